"""torchtune's packs, made when they are asked for."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torchtune.datasets import PackedDataset
from tqdm import tqdm

Pack = dict[str, Tensor]


class LazyPackedDataset(PackedDataset):
    """The same packs as `PackedDataset`, which holds 24 bytes a token for them.

    Attributes:
        first_rows: Pack `i` holds the rows of `ds` from `first_rows[i]` up to `first_rows[i + 1]`.
    """

    def _pack(self) -> None:
        self.first_rows, room = array("q"), 0
        is_quiet = dist.is_initialized() and dist.get_rank() > 0
        for index in tqdm(range(len(self.ds)), "Packing dataset", disable=is_quiet):
            length = len(self.ds[index]["tokens"])
            if length > self.max_seq_len:
                raise ValueError(f"row {index} has {length} tokens, more than a pack holds")
            if length > room:
                self.first_rows.append(index)
                room = self.max_seq_len
            room -= length
        self.first_rows.append(len(self.ds))
        self.packs = _Packs(len(self.first_rows) - 1, self._make_pack)

    def _make_pack(self, number: int) -> Pack:
        rows = [self.ds[index] for index in range(*self.first_rows[number : number + 2])]
        pack = {key: [token for row in rows for token in row[key]] for key in ("tokens", "labels")}
        pack["seq_lens"] = [len(row["tokens"]) for row in rows]
        pack["input_pos"] = [position for length in pack["seq_lens"] for position in range(length)]
        return self._pad_pack(self._convert_to_tensors(pack), padding_idx=self.padding_idx)


class _Packs(Sequence[Pack]):
    def __init__(self, count: int, make: Callable[[int], Pack]) -> None:
        self._numbers, self._make = range(count), make

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._numbers[index]
        return list(map(self._make, chosen)) if isinstance(chosen, range) else self._make(chosen)
