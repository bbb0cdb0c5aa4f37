"""Writing files so that they survive a power cut, and naming the cause when that fails."""

import contextlib
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor
from torch.distributed.checkpoint import CheckpointException

from torchtune_gradnorm.errors import CheckpointError, GradnormError, one_line


def sync(path: Path) -> None:
    """A file's contents, or a folder's entries."""
    # Windows and some network mounts cannot sync a folder.
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    sync(partial)
    partial.replace(path)
    sync(path.parent)


def size_of(folders: Iterable[Path]) -> int:
    return sum(
        file.stat().st_size for folder in folders for file in folder.rglob("*") if file.is_file()
    )


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """Of the whole tensors, if they are sharded."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def free_space(path: Path) -> float:
    usage = shutil.disk_usage(path)
    return usage.free if usage.total else math.inf  # Object-store mounts report no size.


def readable_size(size: float) -> str:
    units = ("bytes", "KiB", "MiB", "GiB", "TiB")
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{size / 1024**power:.{1 if power else 0}f} {units[power]}"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """A full disk reaches us in many forms, such as torch's `unexpected pos 320832 vs 320720`."""
    try:
        yield
    except GradnormError:
        raise
    except (Exception, CheckpointException) as error:
        cause = _root_cause(error)
        reason = cause.strerror if isinstance(cause, OSError) and cause.strerror else None
        free = shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free
        if not reason and free < 1 << 20:
            reason = "No space left on device"
        raise CheckpointError(
            f"Cannot write {path}: {reason or f'{type(cause).__name__}: {one_line(cause)}'} "
            f"({readable_size(free)} free). Make room there, or choose another output_dir."
        ) from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except GradnormError:
        raise
    except (Exception, CheckpointException) as error:
        raise damaged(path, error) from error


def damaged(path: Path | str, error: BaseException) -> CheckpointError:
    cause = one_line(_root_cause(error)).partition(". ")[0]
    return CheckpointError(
        f"Cannot read {path}, which is damaged or cut short ({cause}): restore it from a copy."
    )


def _root_cause(error: BaseException) -> BaseException:
    if isinstance(error, CheckpointException):
        error, _ = next(iter(error.failures.values()))
    while not isinstance(error, OSError) and error.__context__:
        error = error.__context__
    return error
