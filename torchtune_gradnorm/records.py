"""The stored format, its one writer and its one reader. docs/records.md describes it."""

import json
import math
import secrets
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from torchtune_gradnorm.errors import RecordsError

FORMAT = 1
FOLDER = "gradnorm"


def new_run_id() -> str:
    """Sorts by start time, and differs between runs that start together."""
    return f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}"


def check_format(stored: Mapping[str, Any], source: object) -> None:
    version = stored.get("format")
    if not isinstance(version, int):
        raise RecordsError(f"{source} has no format version: torchtune-gradnorm did not write it.")
    if version > FORMAT:
        raise RecordsError(
            f"{source} has format version {version}, and this release reads up to {FORMAT}: "
            "upgrade torchtune-gradnorm."
        )


def strict(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they are stored as null."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in values.items()
    }


class RecordWriter:
    """Appends to one run's file. Each record is on its way to disk when `write` returns."""

    def __init__(self, output_dir: Path, run_id: str) -> None:
        self.path = output_dir / FOLDER / f"{run_id}.jsonl"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b") as file:  # Drop a last line that a kill cut short.
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))

    def write(self, kind: str, step: int, body: Mapping[str, Any]) -> None:
        record = {"format": FORMAT, "type": kind, "step": step, kind: body}
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record, allow_nan=False, separators=(",", ":")) + "\n")


def find_runs(path: Path) -> list[Path]:
    """The record files that `path` stands for, oldest first."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise RecordsError(f"{path} does not exist: give the output_dir of a run.")
    runs = sorted((path if path.name == FOLDER else path / FOLDER).glob("*.jsonl"))
    runs = runs or sorted((path / FOLDER).glob("*.jsonl"))
    if not runs:
        raise RecordsError(f"{path} holds no {FOLDER}/*.jsonl: give the output_dir of a run.")
    return runs


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """Every record in the order written, one line in memory at a time.

    A `start` record at step n supersedes the earlier records of later steps: the run was resumed
    from its checkpoint at n.
    """
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.decode("utf-8-sig", "replace").strip():
                continue
            try:
                record = json.loads(line)
            except ValueError:
                if not line.endswith(b"\n"):
                    return  # The run is writing this line, or was killed while it did.
                fix = "remove that line" if number > 1 else "give the output_dir of a run"
                raise RecordsError(f"{path}, line {number}, is not JSON: {fix}.") from None
            check_format(record if isinstance(record, dict) else {}, f"{path}, line {number},")
            yield record
