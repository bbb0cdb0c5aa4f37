"""Each sample's loss, in a file for each rank beside a run's records. See docs/records.md."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchtune_gradnorm.errors import RecordsError
from torchtune_gradnorm.records.format import FOLDER, FORMAT, check_format, size_and_checksum

VISIT = np.dtype(
    [("index", "<i8"), ("step", "<u4"), ("targets", "<u4"), ("loss", "<f4"), ("max_loss", "<f4")]
)
_ABOUT = "about.json"


class DataFile(NamedTuple):
    """A file whose rows are the dataset's from `first_index` on, and start on these `lines`."""

    path: str
    first_index: int
    lines: np.ndarray


class Place(NamedTuple):
    """`position` counts the file's rows from 0. `digest` is the file's when it was trained on."""

    path: Path
    position: int
    line: int
    digest: list[int]


class SampleStore:
    """The folder `gradnorm/RUN_ID.samples`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def of_run(cls, output_dir: Path, run_id: str) -> "SampleStore":
        return cls(output_dir / FOLDER / f"{run_id}.samples")

    @classmethod
    def beside(cls, records: Path) -> "SampleStore":
        return cls(records.with_suffix(".samples"))

    def begin(self, step: int, rank: int, ranks: int, files: Sequence[DataFile]) -> None:
        """On each rank: drop the visits from `step` on, which a resume or rollback supersedes."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._file(rank).touch()
        for number, file in self._files().items():
            if number == rank or (rank == 0 and number >= ranks):
                kept = int(np.searchsorted(_mapped(file)["step"], step))
                os.truncate(file, kept * VISIT.itemsize)
        if rank == 0:
            for number, source in enumerate(files):
                source.lines.astype("<u4").tofile(self.path / f"lines_{number}.bin")
            sources = [
                {
                    "path": source.path,
                    "first_index": source.first_index,
                    "digest": size_and_checksum(Path(source.path)),
                }
                for source in files
            ]
            partial = self.path / f"{_ABOUT}.partial"
            partial.write_text(json.dumps({"format": FORMAT, "ranks": ranks, "files": sources}))
            partial.replace(self.path / _ABOUT)

    def append(self, rank: int, visits: np.ndarray) -> None:
        with self._file(rank).open("ab") as file:
            file.write(visits.tobytes())

    def exists(self) -> bool:
        return (self.path / _ABOUT).is_file()

    def read(self) -> dict[str, np.ndarray]:
        """Each field of `VISIT` for all ranks' visits, in the order of their steps."""
        files = self._files()
        if missing := set(range(self._about()["ranks"])) - files.keys():
            raise RecordsError(
                f"{self._file(min(missing))} is missing: each rank writes its own samples, so "
                "copy the files of all nodes into that folder."
            )
        # A live run's files grow, so each is mapped once.
        parts = [_mapped(file) for file in files.values()]
        order = np.argsort(np.concatenate([part["step"] for part in parts]), kind="stable")
        return {
            name: np.concatenate([part[name] for part in parts])[order]
            for name in VISIT.names or ()
        }

    def places(self, indices: Sequence[int]) -> dict[int, Place]:
        """Those that are known."""
        places = {}
        for number, source in enumerate(self._about()["files"]):
            lines = _mapped(self.path / f"lines_{number}.bin", np.dtype("<u4"))
            for index in indices:
                if 0 <= (position := index - source["first_index"]) < len(lines):
                    line = int(lines[position])
                    places[index] = Place(Path(source["path"]), position, line, source["digest"])
        return places

    def _about(self) -> dict[str, Any]:
        file = self.path / _ABOUT
        try:
            about = dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError):
            raise RecordsError(f"{file} is damaged: restore it.") from None
        check_format(about, file)
        return about

    def _file(self, rank: int) -> Path:
        return self.path / f"rank_{rank}.bin"

    def _files(self) -> dict[int, Path]:
        numbers = (file.stem.removeprefix("rank_") for file in self.path.glob("rank_*.bin"))
        return {rank: self._file(rank) for rank in sorted(map(int, filter(str.isdecimal, numbers)))}


def _mapped(file: Path, dtype: np.dtype = VISIT) -> np.ndarray:
    """Without a last entry that a kill cut short."""
    count = file.stat().st_size // dtype.itemsize
    return np.memmap(file, dtype, "r", shape=count) if count else np.empty(0, dtype)
