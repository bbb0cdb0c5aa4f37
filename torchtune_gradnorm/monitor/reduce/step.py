"""A step's one all-reduce, which also shows whether the ranks still agree on what it carries.

Its size is the one that the ranks last agreed on. A rank whose parameters or metrics no longer fit
sends zeros and raises a flag. All ranks see the flag, agree again, and repeat the all-reduce.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor.reduce.index import ParameterIndex, outside_group
from torchtune_gradnorm.monitor.reduce.means import Mean, packed
from torchtune_gradnorm.monitor.reduce.parameters import LocalParameter
from torchtune_gradnorm.monitor.reduce.ranks import Ranks, checksum
from torchtune_gradnorm.monitor.reduce.sums import ABS_MAX, SQUARES
from torchtune_gradnorm.monitor.reduce.ties import Evidence

_SPARE_MEAN_SLOTS = 16  # So that metrics which all ranks start to give need no new agreement.


@dataclass(frozen=True, kw_only=True)
class LocalStep:
    """What one rank brings to a step. A tensor is None on all ranks, or on none.

    Attributes:
        sums: `local_sums` of the gradients, a row for each of `parameters`.
        expert_sums: `stacks.expert_sums` of them. A rank that has no stacks may leave it out.
        noise_sums: What `MicroBatchNormHooks.take` gave.
        evidence: Called on all ranks if two stages may share a weight. Without it none do.
        refusal: Why this rank cannot go on. All ranks raise it.
    """

    step: int
    parameters: Sequence[LocalParameter]
    means: Mapping[str, Mean] = field(default_factory=dict)
    loss_scale: Tensor | float = 1.0
    sums: Tensor | None = None
    expert_sums: Tensor | None = None
    noise_sums: Tensor | None = None
    evidence: Callable[[], Evidence] | None = None
    refusal: str | None = None


@dataclass(frozen=True, kw_only=True)
class GlobalStep:
    """The same on every rank, and on the CPU.

    Attributes:
        means: Each metric that some rank gave, or None if it has no weight.
        sums: A row for each name of the index, with replicas counted once.
        shares: Their first column, with zero for each later copy of a tied weight.
        expert_sums: For `Stacks.norms`.
    """

    means: dict[str, float | None]
    loss_scale: float
    sums: Tensor | None
    shares: Tensor | None
    maxima: Tensor | None
    expert_sums: Tensor | None
    noise_sums: Tensor | None


class StepReducer:
    """Make it on all ranks. Without a pipeline, `pipeline_rank` is 0. All raise one's `refusal`."""

    index: ParameterIndex

    def __init__(
        self,
        ranks: Ranks,
        pipeline_rank: int,
        parameters: Sequence[LocalParameter],
        refusal: str | None = None,
    ) -> None:
        self._ranks, self._pipeline_rank = ranks, pipeline_rank
        self._parameters: Sequence[LocalParameter] | None = None
        self._mean_names: dict[str, None] = {}  # All that were ever given, in that order.
        self._agree(LocalStep(step=0, parameters=parameters, refusal=refusal))

    def reduce(self, local: LocalStep) -> GlobalStep:
        """One all-reduce and one host sync, unless the ranks must agree again."""
        self._mean_names |= dict.fromkeys(local.means)
        while (totals := self._all_reduce(local)) is None:
            self._agree(local)

        slots = dict(zip(sorted(self._mean_names), totals["means"].tolist(), strict=False))
        means = {}
        for name in self._mean_names:
            total, weight, givers = slots[name]
            if givers:
                means[name] = total / weight if weight else None
        sums = shares = None
        if "sums" in totals:
            sums = self.index.counted_once(totals["sums"], "gradient")
            shares = sums[:, SQUARES]
            if local.evidence:
                shares = self.index.without_tied_copies(shares, local.evidence)
        return GlobalStep(
            means=means,
            loss_scale=float(totals["loss_scale"]) / self._ranks.size,
            sums=sums,
            shares=shares,
            maxima=totals.get("maxima"),
            expert_sums=totals.get("expert_sums"),
            noise_sums=totals.get("noise_sums"),
        )

    def _all_reduce(self, local: LocalStep) -> dict[str, Tensor] | None:
        """None on all ranks if one of them no longer fits the agreement."""
        names = sorted(self._mean_names)
        is_stale = bool(
            local.parameters is not self._parameters
            or len(names) > self._mean_slots
            or local.refusal
        )
        if is_stale:
            names = []
            if local.sums is not None:
                zeros = local.sums.new_zeros(len(self._parameters or ()), local.sums.shape[1])
                local = replace(local, sums=zeros, expert_sums=None)

        numbers: list[Tensor | float] = [is_stale, *checksum((local.step, names)), local.loss_scale]
        for name in names:
            numbers += (*local.means[name], 1) if name in local.means else (0, 0, 0)
        numbers += [0] * (3 * (self._mean_slots - len(names)))
        parts = {"numbers": packed(numbers, self._ranks.device)}
        maxima = None
        if local.sums is not None:
            parts["sums"] = self.index.contribution(local.sums[:, :ABS_MAX])
            if local.sums.shape[1] > ABS_MAX:
                maxima = self.index.in_rows(local.sums[:, ABS_MAX])
                if self.index.stacks.rows:
                    parts["expert_sums"] = self.index.stacks.contribution(local.expert_sums)
        if local.noise_sums is not None:
            parts["noise_sums"] = local.noise_sums

        totals = self._ranks.all_reduce_sum(parts, maxima, self.index.slot)
        header, loss_scale, means = totals.pop("numbers").split([5, 1, 3 * self._mean_slots])
        stale_ranks, *checksums = header.tolist()
        if stale_ranks or not self._ranks.sent_same(checksums):
            return None
        return totals | {"loss_scale": loss_scale, "means": means.view(-1, 3)}

    @torch.no_grad()
    def _agree(self, local: LocalStep) -> None:
        has_changed = local.parameters is not self._parameters
        refusal = local.refusal or outside_group(local.parameters, self._ranks)
        own = local.step, list(self._mean_names), has_changed, refusal
        steps, names, changes, refusals = zip(*self._ranks.all_gather_object(own), strict=True)
        if refusal := next(filter(None, refusals), None):
            raise SettingError(refusal)
        if min(steps) != max(steps):
            raise SettingError(
                f"One rank's monitor is at step {min(steps)}, and another's at step {max(steps)}: "
                "call step() and load_state_dict() on all ranks."
            )
        if any(changes):
            self.index = ParameterIndex(local.parameters, self._ranks, self._pipeline_rank)
            self._parameters = local.parameters
        self._mean_names = dict.fromkeys(name for of_rank in names for name in of_rank)
        self._mean_slots = len(self._mean_names) + _SPARE_MEAN_SLOTS
