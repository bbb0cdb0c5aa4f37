"""Appending to a run's record file."""

import json
import math
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from torchtune_gradnorm.records.format import FOLDER, FORMAT


def new_run_id() -> str:
    """Sorts by start time, and differs between runs that start together."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}"


class RecordWriter:
    """Each record has been handed to the operating system when `write` returns."""

    def __init__(self, output_dir: Path, run_id: str) -> None:
        self.path = output_dir / FOLDER / f"{run_id}.jsonl"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b") as file:  # Drop a last line that a kill cut short.
            file.seek(0)
            self._size = file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))

    def write(self, kind: str, step: int, body: Mapping[str, Any]) -> None:
        """JSON has no NaN or infinity, so such a value of `body` is stored as null."""
        finite = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in body.items()
        }
        record = {"format": FORMAT, "type": kind, "step": step, kind: finite}
        line = json.dumps(record, allow_nan=False, separators=(",", ":")) + "\n"
        with self.path.open("ab") as file:
            self._size += file.write(line.encode())

    def wrote_last(self) -> bool:
        """False once the file is gone, or a resumed run has taken it over."""
        return self.path.is_file() and self.path.stat().st_size == self._size
