"""Which lines the page's plots hold. static/plot.js draws them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchtune_gradnorm.analysis.findings import error_band
from torchtune_gradnorm.records.history import History, Series
from torchtune_gradnorm.records.incident import printable
from torchtune_gradnorm.report.numbers import to_json_list
from torchtune_gradnorm.report.thinning import LINE_BUCKETS, thin_line

Line = dict[str, Any]
_KINDS = {"nonfinite": "gradient not finite", "loss": "loss not finite"}


class Plot(NamedTuple):
    """`scale` is the y axis that the plot opens with: see `opensOnLog` in static/plot.js."""

    key: str
    title: str
    scale: str
    lines: list[Line]


def plots(runs: Sequence[History]) -> list[Plot]:
    """Those that some run has the data for. The findings name the keys that would add others."""
    result = []
    for key, title, scale, lines_of in _PLOTS:
        lines = [
            line | {"run": number}
            for number, run in enumerate(runs)
            for line in lines_of(run)
            if line["steps"]
        ]
        if lines:
            result.append(Plot(key, title, scale, lines))
    return result


def incident_marks(run: History) -> list[dict[str, Any]]:
    """The first incident of each kind in each bucket of steps."""
    width = run.last_step // LINE_BUCKETS + 1
    marks: dict[tuple[str, int], dict[str, Any]] = {}
    for incident in run.incidents:
        step, kind = incident.step, incident.kind
        mark = {"step": step, "kind": kind, "name": _KINDS.get(kind) or printable(kind)}
        marks.setdefault((kind, step // width), mark)
    return list(marks.values())


def _line(series: Series, name: str, style: str = "solid") -> Line:
    steps, values = thin_line(series)
    return {"name": name, "style": style, "steps": steps.tolist(), "values": to_json_list(values)}


def _level(value: float | None, name: str) -> Iterator[Line]:
    if value and np.isfinite(value):
        yield {"name": name, "style": "level", "steps": [0], "values": [value]}


def _banded(series: Series, low: np.ndarray, high: np.ndarray, name: str) -> Line:
    """A line within a band. It keeps the steps at which either edge stands out, too."""
    rows = np.arange(len(series.steps))
    curves = {"values": series.values, "low": low, "high": high}
    kept = np.unique(np.concatenate([thin_line(Series(rows, c)).steps for c in curves.values()]))
    line = {"name": name, "style": "solid", "steps": series.steps[kept].tolist()}
    return line | {key: to_json_list(curve[kept], 4) for key, curve in curves.items()}


def _metric(key: str) -> Callable[[History], Iterator[Line]]:
    return lambda run: iter([_line(run.series(key), key.rpartition("/")[2])])


def _loss(run: History) -> Iterator[Line]:
    yield _line(run.series("loss"), "loss")
    for key in ("val_loss", "eval_loss"):
        yield _line(run.series(key), key, "dotted")


def _norm(run: History) -> Iterator[Line]:
    norms = run.series("grad_norm")
    yield _line(norms, "norm")
    yield _line(run.series("grad_norm_max"), "largest since the last log", "dotted")
    # A spike may fall between two logged steps.
    spikes = {i.step: i.norm for i in run.incidents if i.kind == "spike" and i.norm}
    steps = np.setdiff1d(np.array(list(spikes), dtype=np.int64), norms.steps)
    yield _line(Series(steps, np.array([spikes[s] for s in steps])), "norm of a spike", "points")
    if len(norms.steps):
        yield from _level(run.settings.get("clip_grad_norm"), "limit")


def _ratios(run: History) -> Iterator[Line]:
    _, (steps, ratios) = run.layers("update_ratio")
    ratios[~(ratios > 0)] = np.nan
    drawn = ~np.isnan(ratios).all(axis=1)
    if drawn.any():
        low, median, high = np.nanquantile(ratios[drawn], [0, 0.5, 1], axis=1)
        yield _banded(Series(steps[drawn], median), low, high, "update / weight")


def _noise(run: History) -> Iterator[Line]:
    steps, table = run.table(["noise_scale/samples", "noise_scale/rel_error", "samples_per_step"])
    scale, error, batch = table.T
    if not np.isnan(scale).all():
        low, high = error_band(scale, error)
        yield _banded(Series(steps, scale), low, high, "noise scale") | {"gap": "not known"}
        if len(batch := batch[np.isfinite(batch)]):
            yield from _level(float(np.median(batch)), "batch")


_PLOTS: list[tuple[str, str, str, Callable[[History], Iterator[Line]]]] = [
    ("loss", "Loss", "auto", _loss),
    ("norm", "Gradient norm, before clipping", "log", _norm),
    ("lr", "Learning rate", "peaks", _metric("lr")),
    ("logit", "Largest attention logit", "auto", _metric("activations/attention_logit_max")),
    ("log-z", "log Z of the output logits", "auto", _metric("activations/log_z")),
    ("ratio", "Update ratio: the layers' median and range", "log", _ratios),
    ("noise", "Noise scale in samples, with its 95% interval", "log", _noise),
]
