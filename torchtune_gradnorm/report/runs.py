"""The runs of a report, each with its verdict, its findings and a short label."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torchtune_gradnorm.analysis.findings import Finding, findings
from torchtune_gradnorm.analysis.verdict import verdict_on
from torchtune_gradnorm.records.history import History
from torchtune_gradnorm.records.incident import printable
from torchtune_gradnorm.records.verdict import Verdict


class JudgedRun(NamedTuple):
    label: str
    history: History
    verdict: Verdict
    findings: list[Finding]


def judge_runs(paths: Sequence[Path]) -> list[JudgedRun]:
    histories = [History.load(path) for path in paths]
    return [
        JudgedRun(printable(label), history, verdict_on(history), findings(history))
        for label, history in zip(_labels(paths), histories, strict=True)
    ]


def _labels(paths: Sequence[Path]) -> list[str]:
    """Each path without the folders that all share, since those tell no run from another."""
    parts = [Path(os.path.normpath(path.absolute())).parts for path in paths]
    shared = len(os.path.commonprefix([folders[:-1] for folders in parts]))
    labels = [str(Path(*folders[shared:])) for folders in parts]
    if len(set(labels)) < len(labels):
        return [f"{label} ({number})" for number, label in enumerate(labels, start=1)]
    return labels
