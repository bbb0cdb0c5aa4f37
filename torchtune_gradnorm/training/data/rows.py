"""From a training set's samples, which may be packs, back to the rows that the user gave."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from torchtune.datasets import ConcatDataset, PackedDataset

from torchtune_gradnorm.records.samples import DataFile
from torchtune_gradnorm.training.data.prefetch import Sample


def is_pack(sample: Sample) -> bool:
    return "seq_lens" in sample


def parts_of(dataset: Any) -> Iterator[Any]:
    """The datasets that a config lists, as they were before packing."""
    if isinstance(dataset, ConcatDataset):
        for part in dataset._datasets:
            yield from parts_of(part)
    else:
        yield dataset.ds if isinstance(dataset, PackedDataset) else dataset


def data_files(dataset: Any) -> list[DataFile]:
    """Of those parts that know their files."""
    files, first_index = [], 0
    for part in parts_of(dataset):
        start = first_index
        for path, lines in part.places() if hasattr(part, "places") else ():
            files.append(DataFile(path, start, lines))
            start += len(lines)
        first_index += len(part)
    return files


class PackedRows:
    """Packs hold the rows in their order, and each row starts at `input_pos` 0."""

    def __init__(self, packs: Any) -> None:
        self._packs = packs

    def of_pack(self, index: int, pack: Sample) -> range:
        continues_earlier_pack = bool(pack["input_pos"][0])
        return range(
            self._rows_before[index] - continues_earlier_pack, self._rows_before[index + 1]
        )

    @functools.cached_property
    def _rows_before(self) -> list[int]:
        return [0, *itertools.accumulate(_rows_started(self._packs))]


def _rows_started(packs: Any) -> Iterator[int]:
    """How many rows begin in each pack."""
    if isinstance(packs, ConcatDataset):
        for part in packs._datasets:
            yield from _rows_started(part)
    elif hasattr(packs, "first_rows"):  # Our own, which would be tokenized again if they were read.
        yield from (end - start for start, end in itertools.pairwise(packs.first_rows))
    else:
        yield from (int((packs[i]["input_pos"] == 0).sum()) for i in range(len(packs)))
