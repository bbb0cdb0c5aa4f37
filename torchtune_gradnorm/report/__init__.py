"""From stored records to findings and one self-contained page."""

from collections.abc import Sequence
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from torchtune_gradnorm.analysis.findings import findings
from torchtune_gradnorm.records.format import FOLDER
from torchtune_gradnorm.records.history import History
from torchtune_gradnorm.report.plots import plots

MOST_TERMINAL_DETAILS = 10


def write_report(paths: Sequence[Path]) -> list[str]:
    """Write `report.html` into the first run's folder, and return the lines for the terminal."""
    runs = [History.load(path) for path in paths]
    found = [(run, findings(run)) for run in runs]
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True)
    page = templates.get_template("page.html").render(
        runs=found, plots=plots(runs), plotly=get_plotlyjs()
    )
    folder = runs[0].file.parent
    target = (folder.parent if folder.name == FOLDER else folder) / "report.html"
    target.write_text(page, encoding="utf-8", errors="backslashreplace")

    lines = []
    for run, run_findings in found:
        lines.append(f"{run.name}: {run.summary}")
        for finding in run_findings:
            lines.append(f"  {finding.topic}: {finding.claim} {finding.evidence}".rstrip())
            lines += [f"    {detail}" for detail in finding.details[:MOST_TERMINAL_DETAILS]]
            if (more := len(finding.details) - MOST_TERMINAL_DETAILS) > 0:
                lines.append(f"    ... and {more} more on the page.")
    return [*lines, f"Wrote {target}"]
