"""How a DeepSpeed engine spreads a model over pipeline stages, tensor shards and experts."""

import re
from typing import Any

import torch.distributed as dist
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.utils import is_model_parallel_parameter
from deepspeed.utils import bwc

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor.experts import is_stack
from torchtune_gradnorm.monitor.names import parameter_names
from torchtune_gradnorm.monitor.reduce.parameters import GroupRank, LocalParameter, Stack
from torchtune_gradnorm.monitor.reduce.replicas import Sharding
from torchtune_gradnorm.monitor.tied_gradients import Tie


class EngineLayout:
    """Raises `SettingError` for a layout in which we cannot tell who holds what.

    Attributes:
        is_data_parallel_only: Whether every rank trains the whole model.
        names: Those of this rank's parameters, but for the later copies of tied ones.
    """

    def __init__(self, engine: Any) -> None:
        self._engine, mpu = engine, engine.mpu
        _refuse_unserved(engine)
        self._tensor = GroupRank(
            bwc.bwc_tensor_model_parallel_rank(mpu), bwc.bwc_tensor_model_parallel_world_size(mpu)
        )
        stages = bwc.bwc_pipeline_parallel_world_size(mpu)
        if engine.dp_world_size * self._tensor.size * stages != dist.get_world_size():
            raise SettingError(
                f"The mpu has {engine.dp_world_size} data-parallel, {self._tensor.size} "
                f"tensor-parallel and {stages} pipeline ranks, which do not make the "
                f"{dist.get_world_size()} that there are: give it Megatron's get_*_world_size "
                "functions, and turn other kinds of parallelism off."
            )
        if stages > 1 and not engine.pipeline_parallelism:
            raise SettingError(
                "The mpu has pipeline stages that the engine does not run, so we cannot tell "
                "which weights are tied: use a PipelineModule."
            )
        self.pipeline_group = bwc.bwc_pipeline_parallel_group(mpu) if stages > 1 else None
        self.is_data_parallel_only = stages == self._tensor.size == 1 and not engine.has_moe_layers

        tied = engine.module.get_tied_weights_and_groups() if stages > 1 else []
        self.ties = [Tie(p, group, engine.gradient_accumulation_steps) for p, group in tied]
        later = {tie.tensor for tie in self.ties if tie.group.rank()}
        self.names = {p: n for p, n in parameter_names(engine.module).items() if p not in later}

    def local_parameter(
        self, tensor: Any, partition_group: dist.ProcessGroup | None, run: range
    ) -> LocalParameter:
        """ZeRO splits `tensor` over `partition_group`, and leaves this rank the elements `run`."""
        name, expert_rank, stack = self.names[tensor], None, None
        shape = getattr(tensor, "ds_shape", tensor.shape)
        splits = self._tensor.size if is_model_parallel_parameter(tensor) else 1
        if is_moe_param(tensor):
            expert_rank = GroupRank.of(self._engine.expert_parallel_group[tensor.group_name])
            name = self._with_global_expert(name, expert_rank)
        elif splits == 1 and is_stack(name, shape):
            stack = Stack.of_run(shape, run.start, len(run))
        # The ranks of one copy differ only along the axes on which it is split.
        data_rank = 0 if partition_group else self._engine.data_parallel_group.rank()
        replica = data_rank * self._tensor.size + (self._tensor.rank if splits == 1 else 0)
        return LocalParameter(
            name,
            shape.numel() * splits,
            tensor,
            Sharding(GroupRank.of(partition_group).size * splits, replica),
            expert_rank=expert_rank if expert_rank and expert_rank.size > 1 else None,
            stack=stack,
            tensor_shards=splits,
        )

    def _with_global_expert(self, name: str, expert_rank: GroupRank) -> str:
        """Each rank numbers its experts from 0. This numbers them as DeepSpeed's checkpoints do."""
        if not (parts := re.fullmatch(r"(.*\.deepspeed_experts)\.(\d+)(\..*)", name)):
            return name
        path, number, rest = parts.groups()
        per_rank = len(self._engine.module.get_submodule(path))
        return f"{path}.{expert_rank.rank * per_rank + int(number)}{rest}"


def _refuse_unserved(engine: Any) -> None:
    auto_experts = engine._config.expert_parallel_config
    fixes = {
        "AutoTP: use a Megatron-style mpu": engine.autotp_size() > 1,
        "AutoEP: use deepspeed.moe.layer.MoE": auto_experts and auto_experts.enabled,
        "sequence parallelism: turn it off": engine.sequence_parallel_size > 1,
        "MoE layers beside tensor or pipeline parallelism: use one or the other": (
            engine.has_moe_layers and engine.dp_world_size < dist.get_world_size()
        ),
    }
    for fix in filter(fixes.get, fixes):
        raise SettingError(f"We cannot read DeepSpeed's gradients exactly with {fix}.")
