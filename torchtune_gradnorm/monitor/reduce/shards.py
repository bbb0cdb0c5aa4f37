"""The part of a tensor that this rank holds, as plain memory."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's memory of `tensor`. Scaling it in place scales `tensor`."""
    # `to_local()` costs more than summing a small tensor does.
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def summed(placements: Iterable[Placement]) -> tuple[Placement, ...]:
    return tuple(Replicate() if isinstance(p, Partial) else p for p in placements)


def local_values(tensor: Tensor) -> Tensor:
    """The values of `tensor` that this rank holds.

    A `Partial` gradient, as sequence parallelism gives to norm weights, holds addends and not
    values. It alone needs a collective.
    """
    if type(tensor) is Tensor or not isinstance(tensor, DTensor):  # The first test is quicker.
        return tensor
    for placement in tensor._spec.placements:
        if type(placement) is not Shard and isinstance(placement, Partial):
            return tensor.redistribute(placements=summed(tensor.placements))._local_tensor
    return tensor._local_tensor


def local_values_as(tensor: Any, placements: tuple[Placement, ...] | None) -> Tensor | None:
    """This rank's values of a gradient, laid out by its parameter's `placements`.

    Autograd may leave a gradient in another layout than its parameter's. That needs a collective.
    """
    if placements is None or tensor is None:
        return tensor
    if tensor._spec.placements != placements:
        tensor = tensor.redistribute(placements=placements)
    return tensor._local_tensor


def blocks(tensor: Tensor, most: int = 1 << 20) -> Iterator[Tensor]:
    """Views of no more than `most` elements. Tensors of one shape are split alike."""
    if tensor.numel() <= most:
        yield tensor
    elif (row_size := tensor.numel() // len(tensor)) <= most:
        yield from tensor.split(most // row_size)
    else:
        for row in tensor:
            yield from blocks(row, most)


def scale_(tensors: Iterable[Tensor], factor: float) -> None:
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for shard in map(local_shard, tensors):
        groups.setdefault((shard.device, shard.dtype), []).append(shard)
    for group in groups.values():
        torch._foreach_mul_(group, factor)
