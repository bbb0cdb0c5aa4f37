"""Finding the weights that pipeline stages share, which nothing in torch marks.

Two tensors on different stages are copies of one weight if their values are equal and so are their
gradients. Values alone would not do, as stages that were seeded alike start with equal weights. The
gradients' sums, which the all-reduce carries anyway, name the suspects, and only those are read
again.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor.reduce.devices import CPU, numbers_to_device
from torchtune_gradnorm.monitor.reduce.shards import local_values
from torchtune_gradnorm.monitor.reduce.sums import ABS_MAX, local_sums

_TOLERANCE = 2e-6  # Copies may be sharded differently, and then their sums round differently.


class Evidence(NamedTuple):
    """This rank's tensors, and its pieces of their gradients.

    `needs_gradients` is set where weights are measured, so that no gradient has matched yet.
    """

    weights: Sequence[Tensor]
    gradients: Sequence[Tensor | None]
    needs_gradients: bool = False

    def fingerprints(self, wanted: Sequence[bool]) -> Tensor:
        """The sums of x^2 and |x| for each wanted weight, the same for its gradient, and a flag."""
        tensors: list[Tensor | None] = []
        for weight, gradient, is_wanted in zip(self.weights, self.gradients, wanted, strict=True):
            tensors += (local_values(weight.detach()), gradient) if is_wanted else (None, None)
        sums = local_sums(tensors, detail=True)[:, :ABS_MAX].reshape(-1, 4)
        return torch.column_stack([sums, sums[:, 0] * self.needs_gradients])


class TiedWeights:
    """It works from reduced values, so all ranks find the same.

    Attributes:
        copies: For the row of each later copy, that of an earlier one.
        is_counted: For each row, whether it is no later copy.
    """

    def __init__(self, stages: Sequence[int], sizes: Sequence[int]) -> None:
        self._stages, self._sizes = stages, sizes
        self.forget()

    def forget(self) -> None:
        """For weights that may have been set anew."""
        # A row is settled by its first gradient, so that later steps need no second look.
        self._unsettled = set(range(len(self._sizes)) if len(set(self._stages)) > 1 else ())
        self._tied: set[tuple[int, int]] = set()
        self._set_copies([])

    def update(self, sums: Tensor, fingerprints: Callable[[set[int]], Tensor]) -> None:
        """Bring `copies` up to date. `fingerprints` gives all ranks' `Evidence` on some rows."""
        if not self._unsettled or not math.isfinite(sum(values := sums.tolist())):
            return
        suspects = self._suspects(values)
        if new := [pair for pair in suspects if pair not in self._tied]:
            self._tied.update(self._confirmed(new, fingerprints({r for p in new for r in p})))
        self._unsettled = {row for row in self._unsettled if not values[row]}.union(*self._tied)
        self._set_copies([pair for pair in suspects if pair in self._tied])

    def _set_copies(self, pairs: Sequence[tuple[int, int]]) -> None:
        self.copies = {later: first for first, later in pairs}
        self.is_counted = torch.ones(len(self._sizes), dtype=torch.bool, device=CPU)
        if pairs:
            self.is_counted[list(self.copies)] = False

    def _suspects(self, values: Sequence[float]) -> list[tuple[int, int]]:
        """Pairs of rows on different stages with one size and one sum."""
        ordered = sorted((self._sizes[r], values[r], r) for r in self._unsettled if values[r])
        pairs = []
        for at, (size, value, row) in enumerate(ordered):
            for other_size, other_value, other in map(
                ordered.__getitem__, range(at + 1, len(ordered))
            ):
                if other_size != size or other_value > value * (1 + _TOLERANCE):
                    break
                if self._stages[row] != self._stages[other]:
                    pairs.append((min(row, other), max(row, other)))
        return pairs

    def _confirmed(self, pairs: list[tuple[int, int]], table: Tensor) -> list[tuple[int, int]]:
        firsts, laters = numbers_to_device(pairs, CPU, torch.long).T
        first, sizes = table[firsts], numbers_to_device(self._sizes, CPU)[firsts, None]
        are_equal = first.isclose(table[laters], rtol=_TOLERANCE, atol=0).all(dim=1)
        # Constants, such as the ones that norm layers start with, are equal without being tied.
        squares, magnitudes = first[:, 0:4:2], first[:, 1:4:2]
        is_constant = (magnitudes**2).isclose(sizes * squares, rtol=_TOLERANCE, atol=0).all(dim=1)
        are_tied = are_equal & ~(is_constant & (sizes[:, 0] > 1))
        if (are_tied & (first[:, 4] > 0) & (first[:, 2] == 0)).any():
            raise SettingError(
                "Two stages hold equal weights, and without gradients we cannot tell whether they "
                "are tied or were seeded alike: take the norm between backward and zero_grad."
            )
        return [pair for pair, is_tied in zip(pairs, are_tied.tolist(), strict=True) if is_tied]
