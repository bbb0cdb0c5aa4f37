"""The page's figures. plotly reads tags in its labels, so all text from a run is escaped."""

import html
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

from torchtune_gradnorm.analysis.findings import error_band
from torchtune_gradnorm.records.history import History, Series
from torchtune_gradnorm.records.incident import printable
from torchtune_gradnorm.report.thinning import thin_line, thin_map

_COLOURS = ("#2563eb", "#d97706", "#059669", "#9333ea", "#0891b2", "#be185d", "#57534e")
_INCIDENT_COLOUR = "#dc2626"


class Plot(NamedTuple):
    title: str
    html: str | None  # None if no run has the data.
    flag: str


def plots(runs: Sequence[History]) -> list[Plot]:
    result = [
        _overlay("Loss", "a loss in the metrics", runs, _loss, log=False),
        _overlay("Gradient norm, before clipping", "log_grad_norm=True", runs, _norm),
    ]
    for run in runs:
        title = "Gradient norm of each layer" + (f": {run.name}" if len(runs) > 1 else "")
        result.append(Plot(title, _heat_map(run), "log_layer_norms=True"))
    return [
        *result,
        _overlay("Update ratio: the layers' median and range", _OPTIMIZER_FLAG, runs, _ratios),
        _overlay("Noise scale in samples, with its 95% interval", _NOISE_FLAG, runs, _noise),
    ]


_OPTIMIZER_FLAG = "log_optimizer_metrics=True, with Adam, AdamW or SGD"
_NOISE_FLAG = "log_noise_scale=True, and enough steps to tell the gradient from zero"


def _label(text: str) -> str:
    return html.escape(printable(text), quote=False)


def _overlay(title: str, flag: str, runs: Sequence[History], draw: Any, log: bool = True) -> Plot:
    figure = go.Figure()
    for number, run in enumerate(runs):
        for trace in draw(run, _COLOURS[number % len(_COLOURS)]):
            if len(runs) > 1:
                trace.name = f"{_label(run.name)}: {trace.name}"
            if len(trace.x):
                figure.add_trace(trace)
    if log and figure.data:
        heights = np.concatenate([np.asarray(trace.y, dtype=float) for trace in figure.data])
        decades = np.log10(heights[heights > 0])
        # Over one or two decades plotly labels every digit, and the labels collide.
        ticks = "D2" if len(decades) and 0.8 < np.ptp(decades) < 3 else None
        figure.update_yaxes(type="log", tickformat="~g", minorloglabels="complete", dtick=ticks)
    figure.update_layout(showlegend=True, legend={"orientation": "h", "y": 1, "yanchor": "bottom"})
    last = max(run.last_step for run in runs)
    figure.update_xaxes(range=[-0.01 * last, 1.02 * last])
    return Plot(title, _rendered(figure, 340, last) if figure.data else None, flag)


def _rendered(figure: go.Figure, height: int, last_step: int) -> str:
    figure.update_layout(template="plotly_white", height=height, margin={"t": 30, "b": 45, "r": 20})
    figure.update_xaxes(title_text="step", dtick=1 if last_step < 10 else None)
    return figure.to_html(full_html=False, include_plotlyjs=False, config={"displaylogo": False})


def _line(series: Series, name: str, colour: str, dash: str = "solid", **style: Any) -> go.Scatter:
    steps, values = thin_line(series)
    return go.Scatter(
        x=steps,
        y=values,
        name=name,
        mode="lines+markers" if len(steps) < 50 else "lines",
        line={"color": colour, "dash": dash, "width": 1.5},
        **style,
    )


def _level(run: History, value: float | None, name: str, colour: str) -> go.Scatter:
    line = {"color": colour, "dash": "dash", "width": 1}
    steps = [0, run.last_step] if value else []
    return go.Scatter(x=steps, y=[value] * len(steps), name=name, mode="lines", line=line)


def _band(steps: np.ndarray, low: np.ndarray, high: np.ndarray, colour: str) -> go.Scatter:
    top, bottom = (thin_line(Series(steps, edge).finite()) for edge in (high, low))
    return go.Scatter(
        x=np.concatenate([top.steps, bottom.steps[::-1]]),
        y=np.concatenate([top.values, bottom.values[::-1]]),
        fill="toself",
        fillcolor=f"rgba{(*hex_to_rgb(colour), 0.15)}",
        mode="none",
        hoverinfo="skip",
        showlegend=False,
    )


def _loss(run: History, colour: str) -> list[go.Scatter]:
    return [
        _line(run.series("loss"), "loss", colour, opacity=0.7),
        *(_line(run.series(key), key, colour, "dot") for key in ("val_loss", "eval_loss")),
    ]


def _norm(run: History, colour: str) -> list[go.Scatter]:
    norms, largest = run.series("grad_norm"), run.series("grad_norm_max")
    limit = run.settings.get("clip_grad_norm") if len(norms.steps) else None
    traces = [
        _line(norms, "norm", colour),
        _line(largest, "largest since the last log", colour, "dot", opacity=0.5),
        _level(run, limit, "limit", colour),
    ]
    # A norm that is not finite has no height, so it is drawn above all others.
    ceiling = 2 * max([norms.finite().values.max(initial=0), *(i.norm or 0 for i in run.incidents)])
    for kind, name, symbol in (("spike", "spike", "circle-open"), ("nonfinite", "not finite", "x")):
        incidents = [incident for incident in run.incidents if incident.kind == kind]
        traces.append(
            go.Scatter(
                x=[incident.step for incident in incidents],
                y=[incident.norm or ceiling or 1 for incident in incidents],
                name=name,
                mode="markers",
                marker={"color": _INCIDENT_COLOUR, "symbol": symbol, "size": 10},
                hovertemplate="step %{x}" + (": %{y:.3g}" if kind == "spike" else ""),
            )
        )
    return traces


def _ratios(run: History, colour: str) -> list[go.Scatter]:
    _, (steps, ratios) = run.layers("update_ratio")
    ratios[~(ratios > 0)] = np.nan
    drawn = ~np.isnan(ratios).all(axis=1)
    if not drawn.any():
        return []
    low, median, high = np.nanquantile(ratios[drawn], [0, 0.5, 1], axis=1)
    line = _line(Series(steps[drawn], median), "update / weight", colour)
    return [_band(steps[drawn], low, high, colour), line]


def _noise(run: History, colour: str) -> list[go.Scatter]:
    steps, table = run.table(["noise_scale/samples", "noise_scale/rel_error", "samples_per_step"])
    scale, error, batch = table.T
    if np.isnan(scale).all():
        return []
    return [
        _band(steps, *error_band(scale, error), colour),
        _line(Series(steps, scale), "noise scale", colour),
        _level(run, float(np.nanmedian(batch)), "batch", colour),
    ]


def _heat_map(run: History) -> str | None:
    names, series = run.layers("l2_norm/grad")
    if not names:
        return None
    steps, norms = thin_map(series)
    figure = go.Figure(
        go.Heatmap(
            x=steps,
            y=[_label(name) for name in names],
            z=np.log10(np.where(norms > 0, norms, np.nan)).T.astype(np.float32),
            colorscale="Viridis",
            colorbar={"title": "log<sub>10</sub>", "thickness": 12},
            hovertemplate="%{y}<br>step %{x}: 10<sup>%{z:.2f}</sup><extra></extra>",
        )
    )
    figure.update_yaxes(autorange="reversed", type="category", showgrid=False)
    return _rendered(figure, min(max(18 * len(names) + 90, 240), 800), run.last_step)
