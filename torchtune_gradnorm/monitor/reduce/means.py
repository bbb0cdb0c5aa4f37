"""Metrics as sums and weights, which add up over micro-batches and ranks and are divided once."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from torchtune_gradnorm.monitor.reduce.devices import numbers_to_device, to_device
from torchtune_gradnorm.monitor.reduce.ranks import Ranks
from torchtune_gradnorm.monitor.reduce.shards import local_values


class Mean(NamedTuple):
    """The metric `total / weight`, with both summed over micro-batches and ranks first.

    Attributes:
        total: This rank's sum, as a number or a scalar tensor. A tensor causes no host sync.
        weight: What `total` is a sum over, such as a count of tokens.
    """

    total: Tensor | float
    weight: Tensor | float

    @classmethod
    def of(cls, values: Tensor) -> "Mean":
        """The mean of all elements of `values`."""
        return cls(_widened(values).sum(), values.numel())


Means = Mapping[str, Mean | Tensor | float]


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _as_mean(name: str, value: object) -> Mean:
    if isinstance(value, tuple):
        return Mean(*value)
    if isinstance(value, Real):
        return Mean(float(value), 1)
    if isinstance(value, Tensor) and value.numel() == 1:
        return Mean(value, 1)
    raise TypeError(f"Give {name} as one number, as Mean(total, weight) or as Mean.of(values).")


def add_into(sums: dict[str, Mean], means: Means) -> None:
    """A bare number counts as a mean of weight 1."""
    for name, value in means.items():
        total, weight = (
            _widened(local_values(n.detach())) if isinstance(n, Tensor) else n
            for n in _as_mean(name, value)
        )
        before = sums.get(name)
        sums[name] = (
            Mean(before.total + total, before.weight + weight) if before else Mean(total, weight)
        )


def packed(numbers: Sequence[Tensor | float], device: torch.device) -> Tensor:
    """Numbers and scalar tensors as one float64 vector, with no host sync."""
    vector = numbers_to_device([0.0 if isinstance(n, Tensor) else n for n in numbers], device)
    for slot, number in enumerate(numbers):
        if isinstance(number, Tensor):
            vector[slot] = to_device(number, device).reshape(())
    return vector


def global_means(means: Mapping[str, Mean], ranks: Ranks) -> dict[str, float]:
    """For use outside a step, as it gathers objects. A metric with no weight has no value."""
    sums: dict[str, Mean] = {}
    own = {name: Mean(float(total), float(weight)) for name, (total, weight) in means.items()}
    for part in ranks.all_gather_object(own):
        add_into(sums, part)
    return {name: float(total / weight) for name, (total, weight) in sums.items() if weight}
