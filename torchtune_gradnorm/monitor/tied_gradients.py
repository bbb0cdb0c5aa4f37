"""Each micro-batch's gradient of a weight that several pipeline stages use.

It is the sum of the stages' parts, and the norm of a sum does not follow from the norms of the
parts. So each stage keeps its parts until the step ends, and the stages add them up then.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor


class Tie(NamedTuple):
    """This rank's copy of a weight, the ranks that hold its copies, and a step's micro-batches."""

    tensor: Tensor
    group: dist.ProcessGroup
    micro_batches: Callable[[], int]


class TiedGradients:
    def __init__(self, ties: Sequence[Tie]) -> None:
        self.ties = {id(tie.tensor): tie for tie in ties}
        self.clear()

    def clear(self) -> None:
        self._parts: dict[int, Tensor] = {}

    def keep(self, key: int, micro_batch: int, gradient: Tensor) -> None:
        if micro_batch < self.ties[key].micro_batches():  # More passes than that are refused.
            self._parts_of(key)[micro_batch].add_(gradient.detach())

    def summed(self) -> Iterator[tuple[int, Tensor]]:
        """Each tie's gradients, on the first of its stages. One all-reduce a tie."""
        for key, tie in self.ties.items():
            if tie.tensor.requires_grad:
                dist.all_reduce(parts := self._parts_of(key), group=tie.group)
                if tie.group.rank() == 0:
                    yield key, parts

    def _parts_of(self, key: int) -> Tensor:
        if key not in self._parts:
            tensor, _, micro_batches = self.ties[key]
            self._parts[key] = tensor.new_zeros(micro_batches(), *tensor.shape)
        return self._parts[key]
