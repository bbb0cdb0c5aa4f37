"""The collectives that we use, over the ranks that train one model."""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torchtune_gradnorm.monitor.reduce.devices import CPU, has_float64, to_device

# A sum can carry maxima only if each rank has a slot of its own. So this many ranks share the sum's
# all-reduce, and more of them take a second one, whose size does not depend on their number.
MAXIMA_SLOTS = 8


class Slot(NamedTuple):
    """This rank's `position` among the `rivals` ranks that may hold the same maximum."""

    position: int
    rivals: int


def checksum(value: object) -> list[int]:
    """Four numbers for an all-reduce, from which `Ranks.sent_same` tells if `value` differed."""
    high, low = divmod(zlib.crc32(repr(value).encode()), 1 << 16)  # Their squares stay exact.
    return [high, high**2, low, low**2]


class Ranks:
    """The ranks that train one model: a process group, a mesh's groups, or this process alone."""

    def __init__(self, groups: Sequence[dist.ProcessGroup], device: torch.device) -> None:
        self.groups = [group for group in groups if group.size() > 1]
        self.size, self.rank = 1, 0
        for group in self.groups:
            self.size, self.rank = self.size * group.size(), self.rank * group.size() + group.rank()
        self.device = device if has_float64(device) else CPU
        if self.groups:
            # Offloaded gradients lie on the CPU, which NCCL cannot reduce.
            backends = dist.get_backend_config(self.groups[0]).split(",")
            served = [backend.split(":")[0] for backend in backends]
            self.device = device if device.type in served else torch.device(served[0])

    @classmethod
    def of(cls, group: dist.ProcessGroup | None, device: torch.device) -> "Ranks":
        """`group`, or all ranks if it is None."""
        group = group or dist.group.WORLD
        return cls([group] if group else [], device)

    @classmethod
    def spanning(cls, meshes: Iterable[DeviceMesh], device: torch.device) -> "Ranks":
        """The fewest ranks that include all of `meshes`."""
        if not (meshes := list(meshes)):
            return cls([], device)
        widest = max(meshes, key=lambda mesh: mesh.size())
        if widest.size() == dist.get_world_size():
            return cls.of(None, device)
        members = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
        if len(members) > widest.size():
            return cls.of(None, device)
        return cls(widest.get_all_groups() if dist.get_rank() in members else [], device)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def members(self) -> set[int]:
        """The global ranks of a process group."""
        return set(
            dist.get_process_group_ranks(self.groups[0]) if self.groups else [dist.get_rank()]
        )

    def sent_same(self, checksums: Sequence[float]) -> bool:
        """n numbers are equal exactly if n times the sum of their squares is their sum squared."""
        high, high_squares, low, low_squares = map(int, checksums)
        return self.size * high_squares == high**2 and self.size * low_squares == low**2

    def all_reduce_sum(
        self, parts: Mapping[str, Tensor], maxima: Tensor | None = None, slot: Slot | None = None
    ) -> dict[str, Tensor]:
        """Each part summed over the ranks, in float64 on the CPU. One host sync.

        The largest of each of the ranks' `maxima` comes back as "maxima". NaN beats any number.
        By default all ranks are rivals. With a `slot`, those that are not must give zero.
        """
        position, rivals = slot or (self.rank, self.size)
        if maxima is not None and rivals <= MAXIMA_SLOTS:
            slots = maxima.new_zeros(MAXIMA_SLOTS, *maxima.shape)
            slots[position] = maxima
            totals = self.all_reduce_sum({**parts, "maxima": slots})
            return totals | {"maxima": totals["maxima"][:rivals].amax(dim=0)}

        reduced = []
        if parts:
            flats = [to_device(part, self.device).double().flatten() for part in parts.values()]
            reduced.append(torch.cat(flats))
            for group in self.groups:
                dist.all_reduce(reduced[0], group=group)
        if maxima is not None:
            parts = {**parts, "maxima": maxima}
            reduced = [torch.cat([*reduced, self._all_reduce_max(maxima).flatten()])]
        pieces = reduced[0].cpu().split([part.numel() for part in parts.values()])
        return {
            name: piece.view(part.shape)
            for (name, part), piece in zip(parts.items(), pieces, strict=True)
        }

    def _all_reduce_max(self, values: Tensor) -> Tensor:
        """A backend's maximum may drop a NaN, so it compares integers that order as floats do."""
        values = to_device(values, self.device).double()
        keys = _flip_negatives(values.where(values == values, math.nan).view(torch.int64))
        for group in self.groups:
            dist.all_reduce(keys, dist.ReduceOp.MAX, group=group)
        return _flip_negatives(keys).view(torch.float64)

    def all_gather_object[T](self, value: T) -> list[T]:
        """Each rank's `value`, in rank order. It is slow, and a healthy step never calls it."""
        values = [value]
        for group in reversed(self.groups):
            gathered: list[Any] = [None] * group.size()
            dist.all_gather_object(gathered, values, group=group)
            values = [value for part in gathered for value in part]
        return values

    def broadcast[T](self, value: T) -> T:
        """Rank zero's `value`."""
        return self.all_gather_object(value)[0]

    def barrier(self) -> None:
        self.all_gather_object(None)


def _flip_negatives(bits: Tensor) -> Tensor:
    """Negative floats' bits order backwards. This turns them round, and is its own inverse."""
    return bits.where(bits >= 0, bits ^ torch.iinfo(torch.int64).max)
