"""A trained parameter as one rank knows it, and its place in the whole model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from torchtune_gradnorm.monitor.reduce.replicas import Sharding


class GroupRank(NamedTuple):
    rank: int
    size: int

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> "GroupRank":
        """With no `group`, this rank is alone."""
        return cls(group.rank(), group.size()) if group else cls(0, 1)


class Stack(NamedTuple):
    """A tensor of `experts` along its first dimension.

    This rank's elements, in order, are `lengths[i]` of expert `held[i]` for each i.
    """

    experts: int
    held: tuple[int, ...]
    lengths: tuple[int, ...]

    @classmethod
    def of_run(cls, shape: Sequence[int], start: int, length: int) -> "Stack":
        """For a rank that holds `length` consecutive elements, from `start`."""
        size, end = max(math.prod(shape[1:]), 1), start + length
        held = tuple(range(start // size, -(-end // size))) if length else ()
        lengths = (min(end, (expert + 1) * size) - max(start, expert * size) for expert in held)
        return cls(shape[0], held, tuple(lengths))


class LocalParameter(NamedTuple):
    """A trained parameter, as one rank knows it.

    Attributes:
        name: Its name in the unwrapped model, or in its stage.
        size: Its number of elements, over all shards.
        tensor: The model's parameter, which the noise scale hooks.
        sharding: How this rank holds it.
        stage: The number of its pipeline stage. By default this rank's in the pipeline group.
        expert_rank: This rank's place in a group whose other ranks hold other experts.
        stack: Set if it holds several experts.
        tensor_shards: Over how many ranks a plain tensor is split already in the backward pass.
    """

    name: str
    size: int
    tensor: Tensor
    sharding: Sharding
    stage: int | None = None
    expert_rank: GroupRank | None = None
    stack: Stack | None = None
    tensor_shards: int = 1
