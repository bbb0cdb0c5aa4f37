"""The `checkpoints/step_N` folders, from which a run resumes. docs/records.md has the format.

A folder counts once it has its manifest, which is written after all else has reached the disk.
"""

import contextlib
import dataclasses
import functools
import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchtune_gradnorm.errors import CheckpointError, SettingError
from torchtune_gradnorm.monitor.reduce.ranks import Ranks
from torchtune_gradnorm.records.format import check_format, size_and_checksum
from torchtune_gradnorm.training.checkpoint import shards
from torchtune_gradnorm.training.checkpoint.files import sync, write_atomically, writing
from torchtune_gradnorm.training.world import World, gathered

FORMAT = 2
FOLDER = "checkpoints"
MANIFEST, _DOUBT, _UNFINISHED = "manifest.json", "doubtful", "unfinished"


@dataclasses.dataclass(frozen=True)
class StepCheckpoint:
    path: Path

    @classmethod
    def at(cls, output_dir: Path, step: int) -> "StepCheckpoint":
        return cls(output_dir / FOLDER / f"step_{step}")

    @classmethod
    def all_in(cls, output_dir: Path) -> list["StepCheckpoint"]:
        """Oldest first, complete or not."""
        paths = output_dir.glob(f"{FOLDER}/step_*")
        found = [cls(path) for path in paths if re.fullmatch(r"step_\d+", path.name)]
        return sorted(found, key=lambda checkpoint: checkpoint.step)

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step_"))

    @property
    def is_complete(self) -> bool:
        return (self.path / MANIFEST).is_file()

    @property
    def is_abandoned(self) -> bool:
        """Whether we began to write or remove it. Other programs use such names too."""
        return (self.path / _UNFINISHED).is_file() and not self.is_complete

    def begin(self) -> None:
        """Each rank calls it before it writes."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / _UNFINISHED).touch()

    @property
    def is_doubtful(self) -> bool:
        """Whether training went wrong around it, and has not gone well since."""
        return (self.path / _DOUBT).is_file()

    def set_doubtful(self, is_doubtful: bool) -> None:
        with contextlib.suppress(OSError):  # Its save may have failed.
            if is_doubtful:
                (self.path / _DOUBT).touch()
            else:
                (self.path / _DOUBT).unlink()

    def manifest(self) -> dict[str, Any]:
        file = self.path / MANIFEST
        try:
            manifest = dict(json.loads(file.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise CheckpointError(f"{file} is damaged") from None
        check_format(manifest, file, FORMAT)
        return manifest

    def commit(self, manifest: Mapping[str, Any], ranks: Ranks) -> None:
        """Sync each rank's files, and then write the manifest. Call it on all ranks."""

        def sync_own_files() -> dict[str, list[int]]:
            with writing(self.path):
                files = shards.own_files(self.path, ranks.rank)
                for file in files:
                    sync(file)
                return {file.name: size_and_checksum(file) for file in files}

        def write_manifest() -> None:
            with writing(self.path):
                whole = {"format": FORMAT, **manifest, "files": files}
                write_atomically(self.path / MANIFEST, json.dumps(whole, indent=1))
                sync(self.path.parent)
                (self.path / _UNFINISHED).unlink()

        files = {
            name: facts for own in gathered(ranks, sync_own_files) for name, facts in own.items()
        }
        gathered(ranks, write_manifest if ranks.is_rank_zero else lambda: None)

    def amend_progress(self, progress: Mapping[str, Any]) -> None:
        """So that a resume from here knows of a rollback to here. For rank zero."""
        manifest = self.manifest()
        manifest["state"]["progress"] = progress
        with writing(self.path):
            write_atomically(self.path / MANIFEST, json.dumps(manifest, indent=1))

    def verify(self, ranks: Ranks) -> None:
        """Check this rank's share of the files against the manifest."""
        for name, saved in sorted(self.manifest()["files"].items())[ranks.rank :: ranks.size]:
            file = self.path / name
            if not file.is_file():
                raise CheckpointError(f"{file} is missing")
            if (size := file.stat().st_size) != saved[0]:
                raise CheckpointError(
                    f"{file} has {size} bytes, not the {saved[0]} that were saved"
                )
            if size_and_checksum(file) != saved:
                raise CheckpointError(f"{file} has changed since it was saved")

    def load(self, model: Mapping[str, Any], world: World, ranks: Ranks) -> dict[str, Any]:
        """A state for `Trainer.load_state_dict`. `model`'s tensors are filled in place."""
        manifest = self.manifest()
        if (bound := manifest["bound_to_mesh"]) and bound != [world.dp_size, world.tp_size]:
            raise SettingError(
                "Cannot resume, because a low-bit optimizer's state cannot be split anew: use "
                f"{bound[0] * bound[1]} ranks and tensor_parallel_dim={bound[1]}, as before."
            )
        if different := sorted(shards.saved_names(self.path) ^ model.keys()):
            raise SettingError(
                f"Cannot resume, because only one of this run and {self.path} trains "
                f"{different[0]}: use the same recipe, or start a new run with "
                "resume_from_checkpoint=False."
            )
        optimizer = shards.read(self.path, model, ranks, is_rank_bound=bool(bound))
        return manifest["state"] | {"model": model, "optimizer": optimizer}

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # From here on it does not count.
            (self.path / MANIFEST).replace(self.path / _UNFINISHED)
        shutil.rmtree(self.path, ignore_errors=True)


def newest_sound(output_dir: Path, world: World) -> tuple[StepCheckpoint | None, list[str]]:
    """On all ranks: the checkpoint to resume from, and why each newer one was passed over."""

    def candidates() -> list[StepCheckpoint]:
        complete = [c for c in StepCheckpoint.all_in(output_dir) if c.is_complete]
        return sorted(complete, key=lambda c: (c.is_doubtful, -c.step))

    found, problems = world.on_rank_zero(candidates), []
    for checkpoint in found:
        try:
            world.on_all_ranks(functools.partial(checkpoint.verify, world.ranks))
        except CheckpointError as error:
            problems.append(str(error))
            continue
        later = [c for c in found[found.index(checkpoint) :] if c.step > checkpoint.step]
        return checkpoint, problems + [f"training went wrong around {c.path}" for c in later]
    return None, problems
