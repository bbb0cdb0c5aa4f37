"""Assembling the page: its text and tables, the data of its plots, and the code that draws them."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2

from torchtune_gradnorm.records.incident import printable
from torchtune_gradnorm.report.comparison import differing_settings, outcomes
from torchtune_gradnorm.report.layers import Layers, layers_of
from torchtune_gradnorm.report.numbers import format_number
from torchtune_gradnorm.report.plots import incident_marks, plots
from torchtune_gradnorm.report.runs import JudgedRun

# They become one script, so each may use what those before it define.
SCRIPTS = ("dom.js", "axes.js", "view.js", "plot.js", "heat_map.js", "layers.js", "main.js")


def render_page(runs: Sequence[JudgedRun]) -> str:
    histories = [run.history for run in runs]
    layers, drawn = [layers_of(history) for history in histories], plots(histories)
    templates = jinja2.Environment(
        autoescape=True, finalize=_as_text, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["number"] = format_number
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return templates.from_string(_static("page.html")).render(
        runs=runs,
        outcomes=outcomes(histories),
        settings=differing_settings(histories),
        plots=drawn,
        layers=layers,
        data={
            "runs": [_run_data(*pair) for pair in zip(runs, layers, strict=True)],
            "plots": [plot._asdict() for plot in drawn],
        },
        style=_static("page.css"),
        script="\n".join(map(_static, SCRIPTS)),
    )


def _run_data(run: JudgedRun, layers: Layers | None) -> dict[str, Any]:
    return {
        "label": run.label,
        "lastStep": run.history.last_step,
        "troubleStep": run.verdict.step if run.verdict.is_trouble else None,
        "marks": incident_marks(run.history),
        "heatMap": layers.heat_map if layers else None,
    }


def _as_text(value: Any) -> Any:
    """Spell out control characters in every string but the template's own markup."""
    return printable(value) if type(value) is str else value


def _static(name: str) -> str:
    return (files(__package__) / "static" / name).read_text(encoding="utf-8")
