"""Whether a step is applied, clipped or skipped. It follows from reduced values alone, so all
ranks decide alike."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtune_gradnorm.errors import NonFiniteGradientError
from torchtune_gradnorm.monitor.options import Options
from torchtune_gradnorm.monitor.spikes import SpikeDetector

MOST_SKIPS_IN_A_ROW = 10
# Beyond this norm Adam's second moment can become infinite, and freeze its weight for good.
LARGEST_USABLE_NORM = math.sqrt(torch.finfo(torch.float32).max)

_ADVICE = {
    None: "no targets to learn from: check the dataset and max_seq_len",
    "spike": "unusable gradients: see the incidents above",
    "nonfinite": "unusable gradients: lower the learning rate, or see the incidents",
}


class Decision(NamedTuple):
    """`kind`, `action` and `baseline` are those of the incident, if there is one."""

    skipped: bool = False
    factor: float = 1.0
    kind: str | None = None
    action: str | None = None
    baseline: float | None = None


class Guards:
    """`cannot_skip` says why, where the weights change before we can decide."""

    def __init__(self, options: Options, *, cannot_skip: str | None = None) -> None:
        self._options, self._cannot_skip = options, cannot_skip
        self.skipped_steps = 0
        self.skips_in_a_row = 0
        self._spikes = SpikeDetector(options.grad_spike_ratio)

    def decide(self, norm: float | None, *, has_targets: bool, loss_scale: float) -> Decision:
        limit = self._options.clip_grad_norm or math.inf
        if not has_targets:
            decision = Decision(skipped=True)
        elif norm is None:
            decision = Decision()
        elif math.isfinite(norm) and min(norm, limit) < LARGEST_USABLE_NORM:
            decision = self._on_finite(norm, limit)
        elif loss_scale > 1:  # Routine: this is how a loss scaler finds its scale.
            self.skipped_steps += 1
            return Decision(skipped=True)
        elif (action := self._options.on_nonfinite_grad) == "ignore":
            decision = Decision()
        else:
            action = "raise" if self._cannot_skip else action
            decision = Decision(True, 1.0, "nonfinite", action, self._spikes.baseline)
        self.skipped_steps += decision.skipped
        self.skips_in_a_row = self.skips_in_a_row + 1 if decision.skipped else 0
        return decision

    def _on_finite(self, norm: float, limit: float) -> Decision:
        action, baseline = self._options.on_grad_spike, self._spikes.baseline
        if action == "ignore" or not self._spikes.observe(norm):
            return Decision(factor=limit / norm if norm > limit else 1.0)
        if action == "clip" and baseline:
            limit = min(limit, baseline)
        factor = 1.0 if action == "skip" else min(limit / norm, 1.0)
        return Decision(action == "skip", factor, "spike", action, baseline)

    def raise_if_stuck(self, decision: Decision, step: int) -> None:
        if decision.action == "raise":
            cause = self._cannot_skip or "on_nonfinite_grad=raise: use skip to pass over such steps"
            raise NonFiniteGradientError(f"The gradient of step {step} is not finite, and {cause}.")
        if self.skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise NonFiniteGradientError(
                f"{self.skips_in_a_row} steps in a row were skipped, up to step {step}, "
                f"for {_ADVICE[decision.kind]}."
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "skipped_steps": self.skipped_steps,
            "skips_in_a_row": self.skips_in_a_row,
            "spikes": self._spikes.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.skipped_steps, self.skips_in_a_row = state["skipped_steps"], state["skips_in_a_row"]
        self._spikes.load_state_dict(state["spikes"])


def most_responsible(
    names: Sequence[str], squares: Tensor, most: int = 5
) -> dict[str, float | None]:
    """Shares of the squared norm. NaN spreads towards the input, so its last holders come first."""
    if broken := (~squares.isfinite()).nonzero().flatten().tolist():
        return {names[row]: None for row in broken[: -most - 1 : -1]}
    shares, rows = (squares / squares.sum()).topk(min(most, len(squares)))
    return {names[row]: share for row, share in zip(rows.tolist(), shares.tolist(), strict=True)}
