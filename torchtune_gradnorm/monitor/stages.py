"""The pipeline stages that one rank holds, as one module."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor.reduce.parameters import GroupRank, LocalParameter


class Stages(nn.ModuleDict):
    """Its keys are `stage_N`."""

    def placed(self, parameter: LocalParameter) -> LocalParameter:
        """`parameter` with its stage, and with its name within that."""
        key, _, name = parameter.name.partition(".")
        if key not in self:
            return parameter
        return parameter._replace(name=name, stage=int(key.removeprefix("stage_")))


def as_module(model: Any, pipeline: GroupRank) -> nn.Module:
    """From a module, a `PipelineStage`, or a list of either.

    Bare modules are numbered as an interleaved schedule deals them out to the ranks.
    """
    if isinstance(model, nn.Module):
        return model
    stages = Stages()
    for position, stage in enumerate(model if isinstance(model, Sequence) else [model]):
        if isinstance(stage, nn.Module):
            stages[f"stage_{position * pipeline.size + pipeline.rank}"] = stage
        elif isinstance(getattr(stage, "submod", None), nn.Module):
            stages[f"stage_{stage.stage_index}"] = stage.submod
        else:
            raise SettingError(
                f"GradMonitor got a {type(stage).__name__} for its model: pass a module, a "
                "PipelineStage, or a list of either."
            )
    return stages
