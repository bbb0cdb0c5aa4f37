"""Each expert's share of the gradient, where one tensor holds a stack of them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from torchtune_gradnorm.monitor.reduce.devices import numbers_to_device, to_device
from torchtune_gradnorm.monitor.reduce.parameters import LocalParameter, Stack
from torchtune_gradnorm.monitor.reduce.sums import SQUARES, local_sums


def expert_sums(parameters: Sequence[LocalParameter], gradients: Sequence[Tensor | None]) -> Tensor:
    """The sum of squares of each expert's piece that this rank holds."""
    pieces: list[Tensor | None] = []
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if not (stack := parameter.stack):
            continue
        if gradient is None or not stack.held:
            pieces += [None] * len(stack.held)
        else:  # A whole stack may be transposed in memory, so that flattening would copy it.
            pieces += gradient.unbind() if gradient.ndim > 1 else gradient.split(stack.lengths)
    return local_sums(pieces)[:, SQUARES]


class Stacks:
    """Gives each expert of each stack a place in one vector.

    Args:
        experts: For each row of the index, how many it holds, or 0.
        own: This rank's stacks by their rows, in the order of its parameters.
    """

    def __init__(
        self, experts: Sequence[int], own: Mapping[int, Stack], device: torch.device
    ) -> None:
        self.rows = [row for row, count in enumerate(experts) if count]
        self._counts = [count for count in experts if count]
        starts = [0, *itertools.accumulate(experts)]
        places = [starts[row] + expert for row, stack in own.items() for expert in stack.held]
        self._places = numbers_to_device(places, device, torch.long)

    def contribution(self, sums: Tensor | None) -> Tensor:
        """This rank's `expert_sums` for the all-reduce."""
        vector = self._places.new_zeros(sum(self._counts), dtype=torch.float64)
        if sums is None:
            return vector
        return vector.index_copy_(0, self._places, to_device(sums, vector.device))

    def norms(self, totals: Tensor, squares: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each stack's row and its experts' norms, unless the source could not show them.

        The experts share out the row's own `squares`, which know of replicas and of a loss scale.
        """
        for row, sums in zip(self.rows, totals.split(self._counts), strict=True):
            if (total := float(sums.sum())) or not squares[row]:
                yield row, (sums * (squares[row] / (total or 1))).sqrt().where(sums != 0, 0)
