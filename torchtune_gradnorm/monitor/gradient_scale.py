"""Whether a pipeline's gradient is the sum of its backward passes, or their mean.

A schedule's `scale_grads` divides by the number of micro-batches after the hooks have read them,
and a stage's module does not know its schedule. So we follow the first element of a few gradients
through the step. It lies on the first shard under any sharding.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from torchtune_gradnorm.monitor.reduce.means import packed
from torchtune_gradnorm.monitor.reduce.parameters import LocalParameter
from torchtune_gradnorm.monitor.reduce.replicas import Sharding
from torchtune_gradnorm.parsing import refusal

_PROBES = 16
_TOLERANCE = 0.1  # Gradients may be accumulated in bf16.


class GradientScale:
    def __init__(self) -> None:
        self._has_matched = False
        self._probe_of: dict[int, int] = {}
        self.clear()

    def watch(self, parameters: Sequence[LocalParameter]) -> None:
        # By name, since the ranks of a stage may list their parameters in different orders.
        ordered = sorted(parameters, key=lambda p: (p.stage or 0, p.name))
        chosen = ordered[:: len(ordered) // _PROBES + 1]
        self._probe_of = {id(parameter.tensor): probe for probe, parameter in enumerate(chosen)}

    def clear(self) -> None:
        self._hooked: list[Tensor | float] = [0.0] * _PROBES

    def read(self, key: int, gradient: Tensor, sharding: Sharding) -> None:
        if (probe := self._probe_of.get(key)) is not None:
            self._hooked[probe] = self._hooked[probe] + _first_element(gradient, sharding)

    def take(
        self,
        parameters: Sequence[LocalParameter],
        gradients: Sequence[Tensor | None],
        device: torch.device,
    ) -> Tensor:
        """The probes as the hooks saw them, and as they are now. Both add up over the ranks."""
        final: list[Tensor | float] = [0.0] * _PROBES
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if (probe := self._probe_of.get(id(parameter.tensor))) is not None:
                final[probe] = _first_element(gradient, parameter.sharding)
        return packed([*self._hooked, *final], device)

    def factor(self, totals: Tensor, micro_batches: int, loss_scale: float) -> float | None:
        """From the all-reduced `take`, 1 or 1 / `micro_batches`. None if this step cannot tell.

        Raises:
            SettingError: If it is neither. Once a step has matched, that is put down to rounding.
        """
        hooked, final = totals[:_PROBES] / loss_scale, totals[_PROBES:]
        if not (hooked.any() or final.any()):
            return None
        for factor in (1, 1 / micro_batches):
            if (final - factor * hooked).norm() <= _TOLERANCE * final.norm():
                self._has_matched = True
                return factor
        if self._has_matched:
            return None
        fix = (
            "the gradient is neither the sum nor the mean of the micro-batches' gradients, "
            "averaged over the data-parallel ranks; with several schedule.step() calls a step, "
            "pass scale_grads=False, and scale the loss and not the gradients."
        )
        raise refusal("log_noise_scale", True, fix)


def _first_element(shard: Tensor | None, sharding: Sharding) -> Tensor | float:
    """Times the number of shards, so that its mean over a stage's ranks is the element itself."""
    if (
        shard is None
        or not shard.numel()
        or (sharding.mesh and sharding.replica != dist.get_rank())
    ):
        return 0.0
    return shard.detach()[(0,) * shard.ndim].real.float() * sharding.shards
