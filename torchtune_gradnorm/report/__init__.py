"""From stored records to lines for the terminal, and one self-contained page."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from torchtune_gradnorm.records.format import FOLDER
from torchtune_gradnorm.report.page import render_page
from torchtune_gradnorm.report.runs import JudgedRun, judge_runs

MOST_TERMINAL_DETAILS = 10


def write_report(paths: Sequence[Path]) -> list[str]:
    """Write the page into the first run's folder, and return the lines for the terminal.

    The page of one run is `report.html`, and that of several is `comparison.html`.
    """
    runs = judge_runs(paths)
    folder = runs[0].history.file.parent
    name = "report.html" if len(runs) == 1 else "comparison.html"
    target = (folder.parent if folder.name == FOLDER else folder) / name
    target.write_text(render_page(runs), encoding="utf-8")
    return [*(line for run in runs for line in _terminal_lines(run)), f"Wrote {target}"]


def _terminal_lines(run: JudgedRun) -> Iterator[str]:
    yield f"{run.history.name}: {run.history.summary}"
    yield f"  Verdict: {run.verdict.describe()}"
    for finding in run.findings:
        yield f"  {finding.topic}: {finding.claim} {finding.evidence}".rstrip()
        yield from (f"    {detail}" for detail in finding.details[:MOST_TERMINAL_DETAILS])
        if (more := len(finding.details) - MOST_TERMINAL_DETAILS) > 0:
            yield f"    ... and {more} more on the page."
