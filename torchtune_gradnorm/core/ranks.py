"""Adding up numbers from all ranks, with one all-reduce and one read by the host."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

T = TypeVar("T")
CPU = torch.device("cpu")


def has_float64(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. A copy to a GPU does not make the host wait."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def sent(numbers: Any, device: torch.device, dtype: torch.dtype = torch.float64) -> Tensor:
    """`torch.tensor`, which on a GPU would make the host wait."""
    return moved(torch.tensor(numbers, dtype=dtype, device=CPU), device)


def summing_device(devices: Iterable[torch.device]) -> torch.device:
    """Where to gather float64 sums from `devices` without making the host wait for them."""
    return next((device for device in devices if device.type == "cuda"), CPU)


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
    def holding(cls, tensors: Sequence[Tensor]) -> "Ranks":
        """The fewest ranks that together hold all of `tensors`. A plain tensor is whole."""
        device = tensors[0].device
        if not (
            dist.is_initialized()
            and (specs := [t._spec for t in tensors if isinstance(t, DTensor)])
        ):
            return cls([], device)
        meshes = {id(spec.mesh): spec.mesh for spec in specs}
        widest = max(meshes.values(), key=lambda mesh: mesh.size())
        if widest.size() == dist.get_world_size():
            return cls.of(None, device)
        members = {rank for mesh in meshes.values() for rank in mesh.mesh.flatten().tolist()}
        if len(members) > widest.size():
            return cls.of(None, device)
        return cls(widest.get_all_groups() if dist.get_rank() in members else [], device)

    def in_own_row(self, values: Tensor) -> Tensor:
        """`values` in this rank's row of zeros, so that a sum carries each rank's maxima."""
        rows = values.new_zeros(self.size, *values.shape)
        rows[self.rank] = values
        return rows

    def add_up(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each part summed over the ranks, in float64 on the CPU. The host waits here."""
        if not parts:
            return {}
        packed = torch.cat([moved(p, self.device).double().flatten() for p in parts.values()])
        for group in self.groups:
            dist.all_reduce(packed, group=group)
        totals = packed.cpu().split([part.numel() for part in parts.values()])
        return {
            name: total.view(part.shape)
            for (name, part), total in zip(parts.items(), totals, strict=True)
        }

    def from_first(self, value: T) -> T:
        """The first rank's `value`. For start-up, not for steps."""
        box = [value]
        for group in self.groups:
            dist.broadcast_object_list(box, group=group, group_src=0)
        return box[0]
