"""Finding and reading record files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchtune_gradnorm.errors import RecordsError
from torchtune_gradnorm.records.format import FOLDER, check_format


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
