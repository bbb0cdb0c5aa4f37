"""Which parameters are experts: those that differ over a group of ranks, and those in stacks."""

import re
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, distribute_tensor

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor.reduce.parameters import GroupRank, LocalParameter, Stack
from torchtune_gradnorm.monitor.reduce.shards import local_shard

ExpertParts = nn.Module | Tensor | Iterable[nn.Module | Tensor]


def is_stack(name: str, shape: Sequence[int], *, is_declared: bool = False) -> bool:
    """Whether the first dimension counts experts, as in transformers' and torchtitan's models."""
    name = name.lower()
    is_one_expert = re.search(r"expert[^.]*\.\d+\.|shared_expert|conv", name)
    return len(shape) == 3 and (is_declared or "expert" in name) and not is_one_expert


class Experts:
    """The `experts` and `expert_group` that the user gave."""

    def __init__(
        self, parts: ExpertParts | None = None, group: dist.ProcessGroup | None = None
    ) -> None:
        if group and parts is None:
            raise SettingError(
                "expert_group needs experts: pass the modules or parameters that differ over it, "
                "or [] on a rank that has none."
            )
        self._parts = [parts] if isinstance(parts, nn.Module | Tensor) else list(parts or ())
        self.group, self._rank = group, GroupRank.of(group)
        self._peers = set(dist.get_process_group_ranks(group)) if group else set()

    def tensors(self) -> set[Tensor]:
        """A module's are looked up anew, since it may have replaced them."""
        return {
            tensor
            for part in self._parts
            for tensor in (part.parameters() if isinstance(part, nn.Module) else [part])
        }

    def rank_of(self, tensor: Tensor) -> GroupRank | None:
        """For a declared expert. A DTensor whose mesh spans the group needs none."""
        mesh = getattr(tensor, "device_mesh", None)
        is_spanned = mesh is not None and self._peers <= set(mesh.mesh.flatten().tolist())
        return self._rank if self._rank.size > 1 and not is_spanned else None

    def placed(self, parameters: Iterable[LocalParameter]) -> list[LocalParameter]:
        """`parameters` with their `expert_rank` and `stack`."""
        declared, placed = self.tensors(), []
        for parameter in parameters:
            if is_declared := parameter.tensor in declared:
                parameter = parameter._replace(expert_rank=self.rank_of(parameter.tensor))
            if is_stack(parameter.name, parameter.tensor.shape, is_declared=is_declared):
                parameter = parameter._replace(stack=_stack_of(parameter))
            placed.append(parameter)
        return placed


def _stack_of(parameter: LocalParameter) -> Stack:
    shape, sharding = parameter.tensor.shape, parameter.sharding
    size = local_shard(parameter.tensor).numel()
    if not (sharding.mesh and sharding.placements and size):
        return Stack.of_run(shape, 0, size)
    # DTensor deals out the experts' numbers as it did the experts, strided shards included.
    by_expert = [p if getattr(p, "dim", None) == 0 else Replicate() for p in sharding.placements]
    numbers = distribute_tensor(
        torch.arange(shape[0]), sharding.mesh, by_expert, src_data_rank=None
    )
    held = tuple(local_shard(numbers).tolist())
    return Stack(shape[0], held, (size // len(held),) * len(held))
