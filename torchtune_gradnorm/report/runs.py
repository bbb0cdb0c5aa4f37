"""The runs of a report, each with its verdict, its findings and a short label."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torchtune_gradnorm.analysis.findings import Finding, findings
from torchtune_gradnorm.analysis.verdict import verdict_on
from torchtune_gradnorm.records.history import History
from torchtune_gradnorm.records.incident import printable
from torchtune_gradnorm.records.verdict import Verdict
from torchtune_gradnorm.report.labels import run_labels


class JudgedRun(NamedTuple):
    label: str
    history: History
    verdict: Verdict
    findings: list[Finding]


def judge_runs(paths: Sequence[Path]) -> list[JudgedRun]:
    histories = [History.load(path) for path in paths]
    return [
        JudgedRun(printable(label), history, verdict_on(history), findings(history))
        for label, history in zip(run_labels(paths), histories, strict=True)
    ]
