"""Counting a replicated tensor once, and noticing when its replicas are not equal.

A replica is a set of ranks that together hold one whole copy of a tensor. The sum S_j over a
replica's shards must be the same for every replica j. Each replica has a pseudo-random tag c_j,
and the all-reduce that carries sum(S_j) also carries sum(c_j S_j). That gives the covariance of c
and S, which is zero if the S_j are equal, and almost surely is not if they differ.
"""

import functools
import math
import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from torchtune_gradnorm.monitor.reduce.devices import CPU, numbers_to_device
from torchtune_gradnorm.monitor.reduce.shards import summed

# Under tensor parallelism each rank computes a replicated gradient for itself, and GPU kernels
# round differently from run to run. So replicas may differ by rounding, and by any amount in a
# gradient that is negligible beside the whole.
_LEAST_TOLERANCE = 1e-4
_NEGLIGIBLE = 1e-9


class Sharding(NamedTuple):
    """How this rank holds a tensor.

    Attributes:
        shards: How many ranks share one copy, or 0 if this rank holds nothing.
        replica: A number that the ranks of one copy share, and no other copy has.
        mesh: A DTensor's mesh.
        placements: A DTensor's placements, with Replicate in place of Partial.
    """

    shards: int
    replica: int
    mesh: DeviceMesh | None = None
    placements: tuple[Placement, ...] | None = None

    @property
    def tag(self) -> float:
        return _tag(self.replica)

    @property
    def counts(self) -> list[float]:
        """This rank's part in the number of replicas, in their tags' sum and in their squares'."""
        return [self.tag**power / self.shards if self.shards else 0.0 for power in range(3)]


@functools.cache
def _tag(replica: int) -> float:
    return random.Random(replica).random()


def shardings(tensors: Iterable[Tensor]) -> list[Sharding]:
    """Equal ones are one object. A plain tensor counts as a whole copy."""
    whole = Sharding(1, dist.get_rank() if dist.is_initialized() else 0)
    known: dict[object, Sharding] = {}
    found, mesh, placements, latest = [], None, None, whole
    for tensor in tensors:
        if type(tensor) is torch.nn.Parameter or not isinstance(tensor, DTensor):  # Quicker first.
            found.append(whole)
            continue
        # Neighbours are mostly sharded alike, and comparing is quicker than hashing.
        if (spec := tensor._spec).mesh is not mesh or spec.placements != placements:
            key = mesh, placements = spec.mesh, spec.placements
            latest = known.get(key) or known.setdefault(key, _on_mesh(mesh, summed(placements)))
        found.append(latest)
    return found


def _on_mesh(mesh: DeviceMesh, placements: tuple[Placement, ...]) -> Sharding:
    if (coordinate := mesh.get_coordinate()) is None:
        return Sharding(0, 0, mesh, placements)
    is_split = [not placement.is_replicate() for placement in placements]
    shards = math.prod(size for size, split in zip(mesh.shape, is_split, strict=True) if split)
    first_shard = tuple(0 if split else at for at, split in zip(coordinate, is_split, strict=True))
    return Sharding(shards, int(mesh.mesh[first_shard]), mesh, placements)


def tolerance(dtypes: Iterable[torch.dtype]) -> float:
    """By what share two replicas' sums may differ."""
    return max([_LEAST_TOLERANCE, *(torch.finfo(d).eps for d in dtypes if d.is_floating_point)])


class Replicas:
    """The replicas of each row of a table, from `Sharding.counts` summed over the ranks."""

    def __init__(self, counts: Tensor, tolerances: Sequence[float]) -> None:
        self.copies = counts[:, 0].round().clamp(min=1)
        self._mean_tag = counts[:, 1] / self.copies
        spread = (counts[:, 2] / self.copies - self._mean_tag**2).clamp(min=0).sqrt()
        self._spread = torch.where(self.copies > 1, spread, math.inf)
        self._tolerances = numbers_to_device(tolerances, CPU)

    def differing(self, sums: Tensor, tagged_sums: Tensor) -> list[int]:
        """The rows whose replicas differ, from sum(S_j) and sum(c_j S_j). None if one is NaN."""
        deviation = (tagged_sums - self._mean_tag * sums).abs() / self._spread
        allowed = self._tolerances * sums + _NEGLIGIBLE * sums.sum()
        return (deviation > allowed).nonzero().flatten().tolist()
