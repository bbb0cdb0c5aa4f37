"""The output folder: one live run at a time, and no weights replaced or half written.

An epoch's weights are written whole into `.saving/`, and a file in there marks them complete. They
then move into place, and the next start finishes a move that was cut short.
"""

import errno
import logging
import re
import secrets
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import filelock

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.training.checkpoint.files import (
    free_space,
    readable_size,
    size_of,
    sync,
    write_atomically,
    writing,
)
from torchtune_gradnorm.training.world import World

logger = logging.getLogger(__name__)

OWNER_FILE = ".gradnorm_run"


class OutputFolder:
    """Make it on all ranks. It refuses a folder that is in use, or cannot take a save."""

    def __init__(self, path: Path, world: World) -> None:
        self.path, self._world = path.resolve(), world
        self.staging = self.path / ".saving"
        self.other_exports: list[Path] = []  # Subfolders with `epoch_N` folders of their own.
        self._is_complete = self.staging / ".complete"
        self._pending: Future[None] | None = None
        # A soft lock would outlive a killed run on another node, and hold its requeued job up.
        self._lock = filelock.FileLock(self.path / ".lock", fallback_to_soft=False)
        token = world.on_rank_zero(self._take)
        world.on_all_ranks(lambda: self._try_a_write(token))
        world.on_rank_zero(lambda: shutil.rmtree(self.staging))

    def epoch(self, number: int) -> Path:
        return self.path / f"epoch_{number}"

    def epochs_from(self, first: int, prefix: str = "epoch") -> list[Path]:
        paths = sorted(p for root in (self.path, *self.other_exports) for p in root.glob("*"))
        numbered = ((re.fullmatch(rf"{prefix}_(\d+)", path.name), path) for path in paths)
        return [path for match, path in numbered if match and int(match[1]) >= first]

    def refuse_if_full(self, needed: int) -> None:
        if (free := free_space(self.path)) < needed:
            raise SettingError(
                f"{self.path} has {readable_size(free)} free, and this run's saves need at "
                f"least {readable_size(needed)}: make room there, or choose another output_dir."
            )

    def set_aside(self, folders: Sequence[Path], *, delete: bool) -> None:
        """Move `folders` into a new one under `earlier/`, in this order. For rank zero."""
        if not (
            folders := [folder for folder in folders if folder.is_dir() and any(folder.iterdir())]
        ):
            return
        size = readable_size(size_of(folders))
        if delete:
            with writing(self.path):
                for folder in folders:
                    shutil.rmtree(folder)
            logger.info(f"overwrite_output_dir=True: deleted {size} of earlier weights and state.")
            return
        numbers = (int(p.name) for p in self.path.glob("earlier/*") if p.name.isdecimal())
        target = self.path / "earlier" / str(max(numbers, default=0) + 1)
        with writing(target):
            for folder in folders:
                place = target / folder.relative_to(self.path)
                place.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(folder, place)
        logger.info(f"Moved {size} of earlier weights and state to {target}.")

    def export(
        self, epoch: int, write: Callable[[], None], *, run_id: str, in_background: bool
    ) -> None:
        """`write` puts the epoch's folder into `staging`. For rank zero."""

        def write_and_commit() -> None:
            try:
                with writing(self.epoch(epoch)):
                    self.staging.mkdir(exist_ok=True)
                    write()
                    for folder in self.staging.glob("epoch_*"):
                        (folder / OWNER_FILE).write_text(run_id)
                    for path in self.staging.rglob("*"):
                        sync(path)
                    write_atomically(self._is_complete, "")
                    self._move_into_place(self.staging)
            finally:
                if not self._is_complete.exists():
                    shutil.rmtree(self.staging, ignore_errors=True)

        self.wait()
        if in_background:
            self._pending = ThreadPoolExecutor(1).submit(write_and_commit)
        else:
            write_and_commit()

    def wait(self) -> None:
        """Until a background export is done. Raises what it raised."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self._lock.release()

    def _take(self) -> str:
        """Lock the folder, finish a killed run's move, and leave a file for all ranks to find."""
        token = secrets.token_hex(8)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(blocking=False)  # The system frees it when its process dies.
            except filelock.Timeout:
                raise SettingError(
                    f"Another run is using {self.path}: wait for it, or choose another output_dir."
                ) from None
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
                logger.warning(
                    f"warning: {self.path} has no file locks: start no second run there."
                )
            if self._is_complete.exists():
                self._move_into_place(self.staging)
            if (renamed := self.path / ".saved").exists():  # How 0.1.0 marked a complete save.
                self._move_into_place(renamed)
            shutil.rmtree(self.staging, ignore_errors=True)
            self.staging.mkdir()
            write_atomically(self.staging / token, token)
        return token

    def _try_a_write(self, token: str) -> None:
        rank = self._world.ranks.rank
        if not (self.staging / token).exists():
            raise SettingError(
                f"Rank {rank} does not see the files that rank 0 writes in {self.path}, and each "
                "rank saves its own shards: choose an output_dir that all nodes share."
            )
        with writing(self.path):
            write_atomically(self.staging / str(rank), token)

    def _move_into_place(self, source: Path) -> None:
        """File by file, since object-store mounts cannot rename a folder."""
        folders = [self.path]
        for file in sorted(source.rglob("*")):
            target = self.path / file.relative_to(source)
            if file.is_dir():
                target.mkdir(exist_ok=True)
                folders.append(target)
            elif file != self._is_complete:
                file.replace(target)
        for folder in folders:
            sync(folder)
        shutil.rmtree(source)
