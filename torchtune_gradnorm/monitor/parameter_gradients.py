"""The usual gradient source: `parameter.grad`, on one device, under DDP or as DTensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import OptState
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor import wrappers
from torchtune_gradnorm.monitor.experts import Experts
from torchtune_gradnorm.monitor.reduce.devices import CPU, numbers_to_device
from torchtune_gradnorm.monitor.reduce.shards import local_values_as, scale_
from torchtune_gradnorm.monitor.reduce.sums import local_sums, unscaled
from torchtune_gradnorm.monitor.source import GradientSource, OptimizerState
from torchtune_gradnorm.monitor.watched import WatchedParameters


class ParameterGradients(GradientSource):
    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        scaler: torch.amp.GradScaler | None = None,
        *,
        whole_model: bool = False,
        experts: Experts | None = None,
    ) -> None:
        self._optimizers, self._unwrapped = optimizers, list(map(wrappers.unwrapped, optimizers))
        if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
            raise SettingError(
                "FSDP1 hides the parameters: use FSDP2 (fully_shard, or fsdp_version=2)."
            )
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in self._unwrapped):
            raise SettingError(
                "LBFGS makes many gradients in one step, so a step has no one norm: use another "
                "optimizer, or call get_total_norm in its closure."
            )
        self._first = optimizers[0] if optimizers else None  # A frozen stage may have none.
        self._wrappers_scaler = wrappers.own_scaler(self._first)
        self._scaler = self._wrappers_scaler or (scaler if scaler and scaler.is_enabled() else None)
        self._watched = WatchedParameters(
            model, optimizers, whole_model=whole_model, experts=experts
        )
        self.parameters = self._watched.all
        tensors = self._first.param_groups[0]["params"] if self._first else model.parameters()
        self.device = next((tensor.device for tensor in tensors), CPU)

    def is_accumulating(self) -> bool:
        return wrappers.is_accumulating(self._first)

    def refresh(self, *, sizes: bool) -> None:
        self._watched.refresh(sizes=sizes)
        self.parameters = self._watched.all

    def loss_scale(self) -> Tensor | None:
        return self._scaler.scale(torch.ones((), device=self.device)) if self._scaler else None

    def local_sums(self, detail: bool) -> Tensor:
        if self._wrappers_scaler and self._still_scaled() == self._unwrapped:
            # Each wrapper's `step()` will unscale, and a second time would fail or shrink them.
            return unscaled(local_sums(self.gradients(), detail=detail), self.loss_scale())
        self._unscale()
        return local_sums(self.gradients(), detail=detail)

    def _still_scaled(self) -> list[Optimizer]:
        """The loop may have unscaled the gradients already, which a scaler allows only once."""
        if not self._scaler:
            return []
        states = self._scaler._per_optimizer_states
        return [o for o in self._unwrapped if states[id(o)]["stage"] is OptState.READY]

    def _unscale(self) -> None:
        for optimizer in self._still_scaled():
            assert self._scaler
            self._scaler.unscale_(optimizer)

    def gradients(self) -> list[Tensor | None]:
        gradients = [tensor.grad for tensor in self._watched.tensors]
        if placements := self._watched.placements:
            return list(map(local_values_as, gradients, placements))
        return gradients

    def clip(self, factor: float, norm: float) -> None:
        scale_([p.grad for p in self._watched.tensors if p.grad is not None], factor)

    def note_overflow(self) -> None:
        """A stage's scaler sees its own gradients alone, and the stages' scales must stay equal."""
        for state in self._scaler._per_optimizer_states.values() if self._scaler else ():
            for found_inf in state["found_inf_per_device"].values():
                found_inf.fill_(1)

    def skip(self) -> None:
        """The caller leaves out `optimizer.step()`, in which a wrapper would update its scaler."""
        if self._wrappers_scaler:
            self._unscale()  # This is where it notes an overflow.
            self._wrappers_scaler.update()
            for optimizer in self._optimizers:
                vars(optimizer)["_is_overflow"] = True  # Accelerate holds its schedule back then.

    def step(self, factor: float) -> None:
        """Step on the gradients times `factor`, inside the optimizer's own pass where it can."""
        for optimizer in self._optimizers:
            _step_scaled(optimizer, factor)

    def optimizer_state(self) -> OptimizerState:
        weights = self._watched.tensors
        return OptimizerState(self._unwrapped, weights, [p.grad is not None for p in weights])


def _step_scaled(optimizer: Any, factor: float) -> None:
    if factor == 1:
        optimizer.step()
        return
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if (
        type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        and all(group["fused"] for group in optimizer.param_groups)
        and parameters[0].device.type in ("cpu", "cuda")  # On MPS, torch 2.11 ignores grad_scale.
        and factor > torch.finfo(torch.float32).tiny
    ):
        optimizer.grad_scale = numbers_to_device(1 / factor, parameters[0].device, torch.float32)
        try:
            optimizer.step()
        finally:
            del optimizer.grad_scale
    else:
        scale_([p.grad for p in parameters if p.grad is not None], factor)
        optimizer.step()
