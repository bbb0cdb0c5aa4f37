"""Tokenizing the next step's samples while this step runs."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

Sample = dict[str, Any]


class Prefetcher:
    def __init__(self, dataset: Any, *, in_background: bool) -> None:
        self._dataset = dataset
        self._thread = ThreadPoolExecutor(1, "prefetch") if in_background else None
        self._pending: dict[tuple[int, ...], Future[list[Sample]]] = {}

    def start(self, indices: Sequence[int]) -> None:
        if self._thread:
            self._pending = {tuple(indices): self._thread.submit(self._read, indices)}

    def wait(self) -> None:
        wait(self._pending.values())

    def take(self, indices: Sequence[int]) -> list[Sample]:
        """The samples at `indices`, which are read now unless they were started."""
        self.wait()
        if started := self._pending.pop(tuple(indices), None):
            if not started.exception():
                return started.result()
            self._thread = None  # Some datasets, such as SQLite's, serve only their own thread.
        return self._read(indices)

    def _read(self, indices: Sequence[int]) -> list[Sample]:
        return [self._dataset[index] for index in indices]
