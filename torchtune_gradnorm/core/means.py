"""Metrics as sums and weights, which add up over micro-batches and ranks and are divided once."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from torchtune_gradnorm.core.ranks import Ranks, moved, sent
from torchtune_gradnorm.core.shards import local_values


class Mean(NamedTuple):
    """The metric `total / weight`. Each is one number, as a tensor or not."""

    total: Tensor | float
    weight: Tensor | float

    @classmethod
    def of(cls, values: Tensor) -> "Mean":
        """The mean of all elements of `values`."""
        return cls(_widened(values).sum(), values.numel())


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _checked(means: Mapping[str, Mean]) -> Mapping[str, Mean]:
    for name, mean in means.items():
        if not isinstance(mean, tuple):
            raise TypeError(
                f"Give {name} as Mean(total, weight) or Mean.of(values), to be averaged."
            )
    return means


def add_into(sums: dict[str, Mean], means: Mapping[str, Mean]) -> None:
    for name, mean in _checked(means).items():
        total, weight = (_widened(n.detach()) if isinstance(n, Tensor) else n for n in mean)
        before = sums.get(name, Mean(0.0, 0.0))
        sums[name] = Mean(before.total + total, before.weight + weight)


def packed(means: Mapping[str, Mean], ranks: Ranks) -> Tensor:
    """Totals and weights by turns, sorted by name so that all ranks agree on the order."""
    numbers = [number for name in sorted(_checked(means)) for number in means[name]]
    plain = [0.0 if isinstance(number, Tensor) else number for number in numbers]
    vector = sent(plain, ranks.device)
    for slot, number in enumerate(numbers):
        if isinstance(number, Tensor):
            vector[slot] = moved(local_values(number.detach()), ranks.device).reshape(())
    return vector


def divided(means: Mapping[str, Mean], totals: Tensor) -> dict[str, float]:
    """From the sum of `packed` over the ranks. A metric with no weight has no value."""
    sums = dict(zip(sorted(means), totals.view(-1, 2).tolist(), strict=True))
    return {name: sums[name][0] / sums[name][1] for name in means if sums[name][1]}


def global_means(means: Mapping[str, Mean], ranks: Ranks) -> dict[str, float]:
    return divided(means, ranks.add_up({"means": packed(means, ranks)})["means"])
