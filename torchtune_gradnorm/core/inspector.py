"""From each rank's local sums to the step's metrics and the decision that all ranks share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchtune_gradnorm.core.layout import Layout
from torchtune_gradnorm.core.means import Mean, divided, packed
from torchtune_gradnorm.core.noise_scale import GroupSums, NoiseScale
from torchtune_gradnorm.core.options import Options
from torchtune_gradnorm.core.ranks import Ranks
from torchtune_gradnorm.core.spikes import SpikeDetector
from torchtune_gradnorm.core.sums import ABS_MAX, ABS_SUM, SQUARES, counted_once
from torchtune_gradnorm.errors import NonFiniteGradientError
from torchtune_gradnorm.incident import Incident
from torchtune_gradnorm.records import FORMAT, check_format

_LOSS_SCALE = " loss scale"  # It rides with the means, under a name that no metric has.
MOST_SKIPS_IN_A_ROW = 10
# Beyond this norm Adam's second moment can become infinite, and freeze its weight for good.
LARGEST_USABLE_NORM = math.sqrt(torch.finfo(torch.float32).max)


@dataclass(kw_only=True)
class Outcome:
    """What was found at one step, and what is to be done about it."""

    step: int
    metrics: dict[str, float] = field(default_factory=dict)
    norm: float | None = None
    samples: float | None = None  # Known on the steps that measure the noise scale.
    factor: float = 1.0
    skipped: bool = False
    should_log: bool = False
    incident: Incident | None = None
    notice: str | None = None  # A line for the log, about a step that is no incident.
    error: NonFiniteGradientError | None = None


class Inspector:
    """Decides from reduced values only, so all ranks decide alike. It touches no tensor of yours.

    `cannot_skip` says why, where the weights change before or despite our decision.
    """

    def __init__(self, options: Options, ranks: Ranks, *, cannot_skip: str | None = None) -> None:
        self.options, self.ranks, self._cannot_skip = options, ranks, cannot_skip
        self.steps = 0
        self._skipped_steps = 0
        self._skips_in_a_row = 0
        self._largest_since_log = 0.0
        self._spikes = SpikeDetector()
        self._noise = NoiseScale()

    @property
    def wants_norm(self) -> bool:
        """Like the other `wants_`, it speaks of the coming step."""
        return self.options.measures_norm(self.steps + 1)

    @property
    def wants_detail(self) -> bool:
        return self.options.log_layer_norms and self.options.measures_stats(self.steps + 1)

    @property
    def wants_groups(self) -> bool:
        return self.options.log_noise_scale and self.options.measures_stats(self.steps + 1)

    def inspect(
        self,
        layout: Layout,
        sums: Tensor | None,
        *,
        groups: Tensor | None = None,
        means: Mapping[str, Mean] | None = None,
        loss_scale: Tensor | float = 1.0,
    ) -> Outcome:
        """Make the step's one all-reduce and one host read, and judge the step.

        `sums` are the `local_sums` of the unscaled gradients, and `groups` is `GroupProbe.take()`.
        """
        means = {**(means or {}), _LOSS_SCALE: Mean(loss_scale, 1)}
        parts = {"means": packed(means, self.ranks)}
        if sums is not None:
            parts["sums"] = sums[:, :ABS_MAX]
            if self.wants_detail:
                parts["maxima"] = self.ranks.in_own_row(sums[:, ABS_MAX])
        if groups is not None:
            parts["groups"] = groups
        totals = self.ranks.add_up(parts) if sums is not None or len(means) > 1 else {}

        self.steps += 1
        outcome = Outcome(
            step=self.steps, metrics=divided(means, totals["means"]) if totals else {}
        )
        scale = outcome.metrics.pop(_LOSS_SCALE, 1.0)
        if "loss" in means and "loss" not in outcome.metrics:
            outcome.notice = (
                f"Step {self.steps} has no targets. The step was skipped. "
                "Its answers are empty, or max_seq_len cuts them off."
            )
            self._skip(outcome, "no targets to learn from: check the dataset and max_seq_len")
        elif sums is not None:
            self._judge(outcome, layout, totals, scale)
        if not outcome.skipped:
            self._skips_in_a_row = 0
        outcome.metrics["skipped_steps"] = self._skipped_steps
        outcome.should_log = self.options.logs(self.steps) or outcome.skipped
        if outcome.should_log:
            self.restart_largest()
        return outcome

    def restart_largest(self) -> None:
        """`grad_norm_max` has been logged."""
        self._largest_since_log = 0.0

    def _judge(
        self, outcome: Outcome, layout: Layout, totals: Mapping[str, Tensor], loss_scale: float
    ) -> None:
        sums = counted_once(totals["sums"], layout.sizes)
        squares = sums[:, SQUARES]
        norm = outcome.norm = math.sqrt(squares.sum())
        limit = self.options.clip_grad_norm or math.inf
        baseline = self._spikes.baseline

        kind = action = None
        if not (math.isfinite(norm) and min(norm, limit) < LARGEST_USABLE_NORM):
            if loss_scale > 1:  # Routine: this is how a loss scaler finds its scale.
                outcome.skipped = True
                self._skipped_steps += 1
            elif self.options.on_nonfinite_grad != "ignore":
                kind, action = "nonfinite", self._stop_nonfinite(outcome)
        else:
            if self.options.on_grad_spike != "ignore" and self._spikes.observe(norm):
                kind, action = "spike", self.options.on_grad_spike
            if action == "skip":
                self._skip(outcome, "unusable gradients: see the incidents above")
            elif norm > (limit := min(limit, baseline) if action == "clip" and baseline else limit):
                outcome.factor = limit / norm
            if "groups" in totals and not outcome.skipped:
                groups = GroupSums(*totals["groups"].tolist())
                unscaled = groups.hooked_squares / loss_scale**2
                self._noise.observe(groups._replace(hooked_squares=unscaled), norm)
                outcome.metrics |= self._noise.metrics()
                outcome.samples = groups.samples

        if kind and action:
            outcome.incident = Incident(
                step=outcome.step,
                kind=kind,
                action=action,
                norm=norm if math.isfinite(norm) else None,
                baseline=baseline,
                parameters=_most_responsible(layout, squares),
            )
        self._add_norm_metrics(outcome, norm)
        if "maxima" in totals:
            outcome.metrics |= _layer_metrics(layout, sums, totals["maxima"].amax(dim=0), norm)

    def _stop_nonfinite(self, outcome: Outcome) -> str:
        if self.options.on_nonfinite_grad == "skip" and not self._cannot_skip:
            self._skip(outcome, "unusable gradients: lower the learning rate, or see the incidents")
            return "skip"
        cause = self._cannot_skip or "on_nonfinite_grad=raise: use skip to pass over such steps"
        outcome.error = NonFiniteGradientError(
            f"The gradient of step {outcome.step} is not finite, and {cause}."
        )
        outcome.skipped = True
        return "raise"

    def _skip(self, outcome: Outcome, reason: str) -> None:
        outcome.skipped = True
        self._skipped_steps += 1
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            outcome.error = NonFiniteGradientError(
                f"{self._skips_in_a_row} steps in a row were skipped, up to step {outcome.step}, "
                f"for {reason}."
            )

    def _add_norm_metrics(self, outcome: Outcome, norm: float) -> None:
        if math.isnan(norm) or norm > self._largest_since_log:
            self._largest_since_log = norm
        if self.options.log_grad_norm:
            outcome.metrics["grad_norm"] = norm
            if self.options.log_every_n_steps > 1:
                outcome.metrics["grad_norm_max"] = self._largest_since_log
        if self.options.clip_grad_norm is not None or self.options.on_grad_spike == "clip":
            outcome.metrics["clip_factor"] = outcome.factor

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers and lists, the same on every rank."""
        return {
            "format": FORMAT,
            "steps": self.steps,
            "skipped_steps": self._skipped_steps,
            "skips_in_a_row": self._skips_in_a_row,
            "largest_since_log": self._largest_since_log,
            "spikes": self._spikes.state_dict(),
            "noise_scale": self._noise.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_format(state, "The monitor's state")
        self.steps, self._skipped_steps = state["steps"], state["skipped_steps"]
        self._skips_in_a_row = state["skips_in_a_row"]
        self._largest_since_log = state["largest_since_log"]
        self._spikes.load_state_dict(state["spikes"])
        self._noise.load_state_dict(state["noise_scale"])


def _layer_metrics(layout: Layout, sums: Tensor, maxima: Tensor, norm: float) -> dict[str, float]:
    return {"l2_norm/grad/global": norm} | layout.named(
        {
            "l2_norm/grad": layout.pooled(sums[:, SQUARES]).sqrt(),
            "abs_mean/grad": layout.pooled(sums[:, ABS_SUM]) / layout.pooled(layout.sizes).clamp(1),
            "abs_max/grad": layout.pooled(maxima, "amax"),
        }
    )


def _most_responsible(layout: Layout, squares: Tensor, most: int = 5) -> dict[str, float | None]:
    """Shares of the squared norm. NaN spreads towards the input, so its last holders come first."""
    if broken := (~squares.isfinite()).nonzero().flatten().tolist():
        return {layout.names[row]: None for row in broken[: -most - 1 : -1]}
    shares, rows = (squares / squares.sum()).topk(min(most, len(squares)))
    return {layout.names[r]: share for r, share in zip(rows.tolist(), shares.tolist(), strict=True)}
