"""Making a Trainer's batches carry the dataset indices of their samples."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, IterableDataset

_KEY = "torchtune_gradnorm_samples"


@dataclass(frozen=True)
class Samples:
    """It travels in the batch, through the loader's workers and its skipping on a resume."""

    indices: list[int]
    lengths: list[int]


class _Numbered(Dataset):
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getattr__(self, name: str) -> Any:
        """Such as `set_epoch`, which Accelerate looks for."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, indices: list[int]) -> tuple[list[int], list[Any]]:
        read_all = getattr(self._dataset, "__getitems__", None)
        return indices, read_all(indices) if read_all else [self._dataset[i] for i in indices]


@dataclass(frozen=True)
class _NumberedCollator:
    collate: Callable[[list[Any]], Any]

    def __call__(self, numbered: tuple[list[int], list[Any]]) -> Any:
        indices, rows = numbered
        lengths = [len(row.get("input_ids", ())) if isinstance(row, Mapping) else 0 for row in rows]
        batch = self.collate(rows)
        if isinstance(batch, MutableMapping):
            batch = copy.copy(batch)  # A collator may give the same object each time.
            batch[_KEY] = Samples(list(map(int, indices)), lengths)
        return batch


def number_samples(loader: Any) -> Any:
    """Make the training `loader` put `Samples` into its batches, if its dataset has indices."""
    inner = getattr(loader, "base_dataloader", None)
    is_dispatched = type(loader).__name__ == "DataLoaderDispatcher"  # It slices each value.
    if inner is None or inner.batch_sampler is None or is_dispatched:
        return loader
    if not isinstance(inner.dataset, IterableDataset | _Numbered):
        vars(inner)["dataset"] = _Numbered(inner.dataset)  # torch guards the attribute.
        inner.collate_fn = _NumberedCollator(inner.collate_fn)
    return loader


def take_samples(inputs: Any) -> Samples | None:
    return inputs.pop(_KEY, None) if isinstance(inputs, MutableMapping) else None
