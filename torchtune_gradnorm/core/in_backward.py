"""Reading each gradient just before a hook steps its optimizer during backward, and frees it."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchtune_gradnorm.core.inspector import Inspector
from torchtune_gradnorm.core.ranks import sent
from torchtune_gradnorm.core.shards import local_values
from torchtune_gradnorm.core.sums import Tally

IN_BACKWARD_FIX = (
    "optimizer_in_bwd changes the weights before the norm is known; set optimizer_in_bwd=False or"
)
CANNOT_SKIP = "optimizer_in_bwd has already applied it: set optimizer_in_bwd=False"


class InBackward:
    def __init__(self, optimizers: Sequence[Optimizer], inspector: Inspector) -> None:
        inspector.options.refuse_step_changes(IN_BACKWARD_FIX)
        self._inspector = inspector
        self._tally: Tally | None = None
        self._rows: dict[int, int] = {}  # By the id of each parameter that has stepped.
        self._handles = [optimizer.register_step_pre_hook(self._read) for optimizer in optimizers]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _this_steps_tally(self) -> Tally:
        """Its first row is empty, and serves the parameters that get no gradient."""
        if self._tally is None:
            self._tally = Tally.of(detail=self._inspector.wants_detail).read([None])
        return self._tally

    def _read(self, optimizer: Optimizer, *_: Any) -> None:
        tally = self._this_steps_tally()
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._rows[id(parameter)] = tally.rows
                    if self._inspector.wants_norm:
                        tally.read([local_values(parameter.grad)])

    def local_sums(self, parameters: Sequence[Tensor]) -> Tensor:
        table = self._this_steps_tally().table()
        return table[sent([self._rows.get(id(p), 0) for p in parameters], table.device, torch.long)]

    def take_stepped(self) -> Collection[int]:
        """End the step, and give the ids of the parameters that took part in it."""
        stepped, self._rows, self._tally = self._rows, {}, None
        return stepped
