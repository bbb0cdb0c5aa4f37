"""One run's records as arrays."""

import bisect
import heapq
import itertools
import operator
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchtune_gradnorm.errors import RecordsError
from torchtune_gradnorm.records.incident import Incident
from torchtune_gradnorm.records.reader import find_runs, read_records
from torchtune_gradnorm.records.verdict import Verdict


class Series(NamedTuple):
    """`values` has a row for each step, and NaN where a value was not finite or not there."""

    steps: np.ndarray
    values: np.ndarray

    def finite(self) -> "Series":
        kept = np.isfinite(self.values)
        return Series(self.steps[kept], self.values[kept])


class _Block(NamedTuple):
    """All records with the same keys. A run has few kinds, so the keys are kept once a kind."""

    steps: list[int]
    rows: list[np.ndarray]


@dataclass(kw_only=True)
class History:
    """One history: records that a resume or a rollback has superseded are left out.

    Attributes:
        settings: The latest `start` record.
        state: `finished`, `interrupted` or `failed`, or `unfinished` if no end is recorded.
        end_reason: The signal or the error that ended it.
    """

    name: str
    file: Path
    earlier_runs: int
    settings: dict[str, Any] = field(default_factory=dict)
    incidents: list[Incident] = field(default_factory=list)
    state: str = "unfinished"
    end_reason: str | None = None
    _verdicts: list[tuple[int, Verdict]] = field(default_factory=list)
    _updates: list[tuple[int, dict[str, Any]]] = field(default_factory=list)
    _blocks: dict[tuple[str, ...], _Block] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "History":
        """The latest run under `path`."""
        *earlier, file = find_runs(path)
        run = cls(name=str(path), file=file, earlier_runs=len(earlier))
        try:
            for record in read_records(file):
                run._add(record["type"], record["step"], record[record["type"]])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise RecordsError(f"{file} has a damaged record ({error!r}): restore it.") from error
        if not (run.last_step or run.incidents or run.state != "unfinished"):
            raise RecordsError(f"{file} has no logged step: wait for one, or log more often.")
        return run

    def _add(self, kind: str, step: int, body: dict[str, Any]) -> None:
        if kind == "metrics":
            block = self._blocks.setdefault(tuple(body), _Block([], []))
            block.steps.append(step)
            block.rows.append(np.array(list(body.values()), dtype=np.float64))
        elif kind == "incident":
            self.incidents.append(_known_fields(Incident, body))
        elif kind == "verdict":
            self._verdicts.append((step, _known_fields(Verdict, body)))
        elif kind == "updates":
            self._updates.append((step, body))
        elif kind == "end":
            self.state, self.end_reason = body["state"], body["reason"]
        elif kind == "start":
            self.settings, self.state, self.end_reason = body, "unfinished", None
            self.incidents = [i for i in self.incidents if i.step <= step or i.kind == "rollback"]
            self._verdicts = [(at, verdict) for at, verdict in self._verdicts if at <= step]
            self._updates = [(at, updates) for at, updates in self._updates if at <= step]
            for block in self._blocks.values():
                kept = bisect.bisect_right(block.steps, step)
                del block.steps[kept:], block.rows[kept:]

    @property
    def verdict(self) -> Verdict | None:
        """The last that the live run stored. `analysis.verdict.verdict_on` gives the final one."""
        return self._verdicts[-1][1] if self._verdicts else None

    @property
    def updates(self) -> dict[int, dict[str, Any]]:
        """The `updates` records, by step."""
        return dict(self._updates)

    @property
    def last_step(self) -> int:
        return max((block.steps[-1] for block in self._blocks.values() if block.steps), default=0)

    @property
    def summary(self) -> str:
        planned = self.settings.get("planned_steps")
        of_planned = f" of {planned:,}" if planned and self.state != "finished" else ""
        parts = [f"{self.state}, {self.last_step:,}{of_planned} steps"]
        if len(loss := self.series("loss").values):
            first, last = (f"{v:.4g}" if np.isfinite(v) else "not finite" for v in loss[[0, -1]])
            parts.append(f"loss {first}" + f" at first and {last} at last" * (len(loss) > 1))
        if self.earlier_runs:
            parts.append(f"the latest of {self.earlier_runs + 1} runs in {self.file.parent}")
        return ", ".join(parts) + "."

    def rows(self) -> Iterator[dict[str, float]]:
        """For each logged step, its number as `step` and all its metrics."""
        blocks = (zip(b.steps, b.rows, itertools.repeat(keys)) for keys, b in self._blocks.items())
        by_step = operator.itemgetter(0)
        for step, records in itertools.groupby(heapq.merge(*blocks, key=by_step), by_step):
            row: dict[str, float] = {"step": step}
            for _, values, keys in records:
                row.update(zip(keys, values.tolist(), strict=True))
            yield row

    def series(self, key: str) -> Series:
        steps, values = self.table([key])
        return Series(steps, values[:, 0])

    def layers(self, prefix: str) -> tuple[list[str], Series]:
        """The layers that have the metric `prefix`, and a column for each."""
        keys = {k: None for keys in self._blocks for k in keys if k.startswith(f"{prefix}/")}
        keys.pop("l2_norm/grad/global", None)
        return [key.removeprefix(f"{prefix}/") for key in keys], self.table(list(keys))

    def table(self, wanted: list[str]) -> Series:
        """The steps that have any of the `wanted` keys, with a column for each key."""
        steps, tables = [], [np.empty((0, len(wanted)))]
        for keys, block in self._blocks.items():
            place = {key: column for column, key in enumerate(keys)}
            present = [column for column, key in enumerate(wanted) if key in place]
            if present and block.steps:
                sources = np.array([place[wanted[column]] for column in present])
                tables.append(np.full((len(block.steps), len(wanted)), np.nan))
                tables[-1][:, present] = [row[sources] for row in block.rows]
                steps += block.steps
        order = np.argsort(steps, kind="stable")
        return Series(np.array(steps, dtype=np.int64)[order], np.concatenate(tables)[order])


def _known_fields(kind: type[Any], body: dict[str, Any]) -> Any:
    return kind(**{f.name: body[f.name] for f in fields(kind) if f.name in body})


def read_metrics(output_dir: str | os.PathLike[str]) -> list[dict[str, float]]:
    """A run's metrics, ready for `pandas.DataFrame`.

    Args:
        output_dir: A run's folder, which stands for its latest run, or one of its record files.

    Returns:
        One row for each logged step, with its number under `step`, and with resumes and rollbacks
        resolved. A value that was not finite is NaN.
    """
    return list(History.load(Path(output_dir).expanduser()).rows())
