"""The rows of the table that has a column for each run."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torchtune_gradnorm.records.history import History
from torchtune_gradnorm.report.numbers import format_number

MISSING = "not recorded"


class Row(NamedTuple):
    name: str
    cells: list[str]


def outcomes(runs: Sequence[History]) -> list[Row]:
    columns = [_outcome(run) for run in runs]
    return [row for row in _rows(columns) if set(row.cells) != {MISSING}]


def differing_settings(runs: Sequence[History]) -> list[Row]:
    columns = [dict(_flattened(run.settings)) for run in runs]
    return sorted(row for row in _rows(columns) if len(set(row.cells)) > 1)


def _rows(columns: Sequence[Mapping[str, str]]) -> list[Row]:
    names = dict.fromkeys(name for column in columns for name in column)
    return [Row(name, [column.get(name, MISSING) for column in columns]) for name in names]


def _outcome(run: History) -> dict[str, str]:
    def last(*keys: str) -> str:
        values = [value for key in keys for value in run.series(key).values[-1:]]
        return format_number(values[0]) if values else MISSING

    planned, rates = run.settings.get("planned_steps"), run.series("lr").finite().values
    return {
        "State": run.state,
        "Steps": f"{run.last_step:,}" + (f" of {planned:,}" if planned else ""),
        "Last loss": last("loss"),
        "Last validation loss": last("val_loss", "eval_loss"),
        "Incidents": f"{len(run.incidents):,}",
        "Highest lr": format_number(rates.max()) if len(rates) else MISSING,
    }


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Keys and values as an override would spell them."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, float) and value.is_integer() and abs(value) < 1e6:
            yield prefix + key, str(int(value))  # 1.0 and 1 are one setting.
        elif isinstance(value, str | bool):
            yield prefix + key, str(value)
        else:
            yield prefix + key, json.dumps(value, ensure_ascii=False)
