"""One run's records as arrays."""

import bisect
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchtune_gradnorm.errors import RecordsError
from torchtune_gradnorm.records.incident import Incident
from torchtune_gradnorm.records.reader import find_runs, read_records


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
    name: str
    file: Path
    earlier_runs: int
    settings: dict[str, Any]
    incidents: list[Incident]
    _blocks: dict[tuple[str, ...], _Block]

    @classmethod
    def load(cls, path: Path) -> "History":
        """The latest run under `path`."""
        *earlier, file = find_runs(path)
        run = cls(
            name=str(path),
            file=file,
            earlier_runs=len(earlier),
            settings={},
            incidents=[],
            _blocks={},
        )
        try:
            for record in read_records(file):
                run._add(record["type"], record["step"], record[record["type"]])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise RecordsError(f"{file} has a damaged record ({error!r}): restore it.") from error
        if not (run.last_step or run.incidents):
            raise RecordsError(f"{file} has no logged step: wait for one, or log more often.")
        return run

    def _add(self, kind: str, step: int, body: dict[str, Any]) -> None:
        if kind == "metrics":
            block = self._blocks.setdefault(tuple(body), _Block([], []))
            block.steps.append(step)
            block.rows.append(np.array(list(body.values()), dtype=np.float64))
        elif kind == "incident":
            self.incidents.append(Incident(**{f.name: body[f.name] for f in fields(Incident)}))
        elif kind == "start":
            self.settings = body
            self.incidents = [incident for incident in self.incidents if incident.step <= step]
            for block in self._blocks.values():
                kept = bisect.bisect_right(block.steps, step)
                del block.steps[kept:], block.rows[kept:]

    @property
    def last_step(self) -> int:
        return max((block.steps[-1] for block in self._blocks.values() if block.steps), default=0)

    @property
    def summary(self) -> str:
        parts = [f"{self.last_step:,} steps"]
        if len(loss := self.series("loss").finite().values):
            parts.append(f"loss {loss[0]:.4g} at first and {loss[-1]:.4g} at last")
        if self.earlier_runs:
            parts.append(f"the latest of {self.earlier_runs + 1} runs in {self.file.parent}")
        return ", ".join(parts) + "."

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
