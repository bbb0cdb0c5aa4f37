"""The runs of a report, each with its verdict, its findings and a short label."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torchtune_gradnorm.analysis.findings import Finding, findings
from torchtune_gradnorm.analysis.verdict import verdict_on
from torchtune_gradnorm.errors import RecordsError
from torchtune_gradnorm.records.history import History
from torchtune_gradnorm.records.incident import printable
from torchtune_gradnorm.records.samples import SampleStore
from torchtune_gradnorm.records.verdict import Verdict
from torchtune_gradnorm.report.labels import run_labels
from torchtune_gradnorm.report.samples import SuspectRow, suspect_rows

_SUSPECTS = 10


class JudgedRun(NamedTuple):
    label: str
    history: History
    verdict: Verdict
    findings: list[Finding]
    suspects: list[SuspectRow]


def judge_runs(paths: Sequence[Path]) -> list[JudgedRun]:
    histories = [History.load(path) for path in paths]
    return [
        JudgedRun(
            printable(label), history, verdict_on(history), findings(history), _suspects(history)
        )
        for label, history in zip(run_labels(paths), histories, strict=True)
    ]


def _suspects(history: History) -> list[SuspectRow]:
    """People share the page, so it shows training text only if the run asked for that."""
    store, with_text = SampleStore.beside(history.file), history.settings.get("store_sample_text")
    try:
        return suspect_rows(store, _SUSPECTS, with_text=bool(with_text))
    except (OSError, RecordsError):  # It has none, or not all. `gradnorm samples` says which.
        return []
