"""The gradient source for `optimizer_in_bwd`, where hooks step and free each gradient at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchtune_gradnorm.monitor.parameter_gradients import ParameterGradients
from torchtune_gradnorm.monitor.reduce.devices import numbers_to_device
from torchtune_gradnorm.monitor.reduce.shards import local_values_as
from torchtune_gradnorm.monitor.reduce.sums import DETAIL, PLAIN, NormAccumulator
from torchtune_gradnorm.monitor.schedule import Schedule
from torchtune_gradnorm.monitor.source import OptimizerState

IN_BACKWARD_FIX = (
    "optimizer_in_bwd changes the weights before the norm is known; set optimizer_in_bwd=False or"
)


class InBackwardGradients(ParameterGradients):
    """It reads each gradient just before its optimizer steps."""

    cannot_skip = "optimizer_in_bwd has already applied it: set optimizer_in_bwd=False"

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], schedule: Schedule
    ) -> None:
        schedule.options.refuse_step_changes(IN_BACKWARD_FIX)
        super().__init__(model, optimizers)
        self._schedule = schedule
        self._norms = self._finished_norms = NormAccumulator()
        # The row of `_norms` for the id of each parameter that has stepped.
        self._rows: dict[int, int] = {}
        self._finished_rows: dict[int, int] = {}
        self._handles = [o.register_step_pre_hook(self._read) for o in self._unwrapped]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _read(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._rows:
            self._norms = self._new_norms()
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._rows[id(parameter)] = self._norms.rows
                    if self._schedule.wants_norm:
                        self._norms.read(
                            [
                                local_values_as(
                                    parameter.grad, getattr(parameter, "placements", None)
                                )
                            ]
                        )

    def _new_norms(self) -> NormAccumulator:
        """Its first row is zero, and serves the parameters that get no gradient."""
        return NormAccumulator(DETAIL if self._schedule.wants_layer_norms else PLAIN).read([None])

    def refresh(self, *, sizes: bool) -> None:
        self._finished_norms = self._norms if self._rows else self._new_norms()
        self._finished_rows, self._rows = self._rows, {}
        super().refresh(sizes=sizes)

    def local_sums(self, detail: bool) -> Tensor:
        table = self._finished_norms.table()
        rows = [self._finished_rows.get(id(p.tensor), 0) for p in self.parameters]
        return table[numbers_to_device(rows, table.device, torch.long)]

    def step(self, factor: float) -> None:
        """The hooks have."""

    def optimizer_state(self) -> OptimizerState:
        weights = self._watched.tensors
        stepped = [id(weight) in self._finished_rows for weight in weights]
        return OptimizerState(self._unwrapped, weights, stepped, has_gradients=False)
