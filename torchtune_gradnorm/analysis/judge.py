"""The verdict on a run, from its steps one at a time. docs/health.md gives the rules.

The live run feeds it every step, and a stored run without a verdict feeds it the logged ones.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from torchtune_gradnorm.analysis.reward import RewardTrend
from torchtune_gradnorm.analysis.trend import LossTrend
from torchtune_gradnorm.analysis.updates import UpdateEvidence
from torchtune_gradnorm.records.verdict import Verdict

LEAST_STEPS = 10
STREAK = 5  # Bad steps in a row that make a divergence.
_JUMP = 10  # Times the loss or the norm so far. Then the update is worth a look.
_INCIDENT_WINDOW, _MOST_INCIDENTS = 100, 6
_STALL_AFTER = 100
_DAMAGING_ATTENTION_LOGIT = 1e3  # Wortsman et al. 2023.


@dataclass
class _Episode:
    """A stretch of steps whose loss is high, or whose loss or gradient is not finite."""

    step: int
    loss_before: float | None
    peak: float = 0.0
    bad_in_a_row: int = 0
    good_in_a_row: int = 0
    is_confirmed: bool = False


@dataclass
class _Seen:
    """Plain values, so that they go into a checkpoint as they are."""

    steps: int = 0
    first_norms: list[float] = field(default_factory=list)
    large_norms_since: list[int] = field(default_factory=list)
    zero_norms_since: list[int] = field(default_factory=list)
    incidents: list[int] = field(default_factory=list)
    best_validation: tuple[int, float] | None = None
    first_validation: float = 0.0
    last_validation: float | None = None
    attention_logit: float = 0.0
    is_flat: bool = False


class Judge:
    """`rate_key` is what the user calls the learning rate, such as `optimizer.lr`."""

    def __init__(self, rate_key: str = "lr") -> None:
        self.rate_key = rate_key
        self._seen, self._loss, self.updates = _Seen(), LossTrend(), UpdateEvidence()
        self._reward = RewardTrend()
        self._episode: _Episode | None = None

    @property
    def has_diverged(self) -> bool:
        """Whether the loss or the reward has, and is not back. `on_divergence` acts on this."""
        return bool((self._episode and self._episode.is_confirmed) or self._reward.divergence())

    @property
    def is_calm(self) -> bool:
        """Whether the latest step gives no reason to doubt the weights that it started from."""
        return self._episode is None and not self._reward.divergence()

    def has_jumped(self, loss: float | None, norm: float | None) -> bool:
        """Whether a step, not yet added, is so far out that its update should be measured."""
        if self._episode and (self._episode.is_confirmed or self._episode.bad_in_a_row > 1):
            return False
        norms = self._seen.first_norms
        is_early = 0 < len(norms) < 16 and norm is not None and norm > _JUMP * max(norms) > 0
        return is_early or (loss is not None and loss > self._loss.ceiling)

    def add_step(
        self, step: int, metrics: Mapping[str, Any], norm: float | None, *, has_incident: bool
    ) -> None:
        """`has_incident` is for a spike or a non-finite step that no sample accounts for."""
        seen, loss = self._seen, metrics.get("loss")
        seen.steps += 1
        seen.attention_logit = metrics.get("activations/attention_logit_max", seen.attention_logit)
        seen.incidents = [at for at in seen.incidents if at > step - _INCIDENT_WINDOW]
        seen.incidents += [step] * has_incident
        is_finite = all(value is None or math.isfinite(value) for value in (loss, norm))
        self._reward.add(step, metrics)
        if (
            is_finite and self._reward.recent
        ):  # Its loss need not fall, and its gradient may be zero.
            loss = norm = None
        if is_finite and norm is not None:
            self._add_norm(step, norm)
        if not is_finite or (loss is not None and loss > self._loss.ceiling):
            self._add_bad_step(
                step, loss if loss is not None and math.isfinite(loss) else math.inf, is_finite
            )
        else:
            self._add_good_step(loss)
        seen.is_flat = self._is_flat()

    def add_validation_loss(self, step: int, loss: float) -> None:
        seen = self._seen
        seen.last_validation = loss if math.isfinite(loss) else math.inf
        if math.isfinite(loss) and (seen.best_validation is None or loss < seen.best_validation[1]):
            seen.first_validation = seen.first_validation or loss
            seen.best_validation = step, loss

    def _add_norm(self, step: int, norm: float) -> None:
        seen = self._seen
        if len(seen.first_norms) < 16:
            seen.first_norms = [*seen.first_norms, norm]
        is_large = norm > 100 * median(seen.first_norms) > 0
        # Each is the first step of the present streak, and its length.
        for streak, goes_on in (
            (seen.large_norms_since, is_large),
            (seen.zero_norms_since, norm == 0),
        ):
            streak[:] = ([streak[0], streak[1] + 1] if streak else [step, 1]) if goes_on else []

    def _add_bad_step(self, step: int, loss: float, is_finite: bool) -> None:
        before = (self._loss.best or self._loss.level) if self._loss.recent else None
        episode = self._episode = self._episode or _Episode(step, before)
        if is_finite or not episode.peak:
            episode.peak = (
                max(loss, episode.peak if math.isfinite(episode.peak) else 0)
                if is_finite
                else math.inf
            )
        episode.bad_in_a_row, episode.good_in_a_row = episode.bad_in_a_row + 1, 0
        is_blown_up = (
            is_finite and loss > _JUMP * (before or math.inf) and self.updates.are_outsized
        )
        episode.is_confirmed |= episode.bad_in_a_row >= STREAK or is_blown_up

    def _add_good_step(self, loss: float | None) -> None:
        if loss is not None:
            self._loss.add(loss)
        if not (episode := self._episode):
            return
        episode.bad_in_a_row, episode.good_in_a_row = 0, episode.good_in_a_row + 1
        if not episode.is_confirmed or (
            episode.good_in_a_row >= 2 * STREAK and self._has_recovered(episode)
        ):
            self._episode = None

    def _has_recovered(self, episode: _Episode) -> bool:
        if not self._loss.is_usable or episode.loss_before is None:
            return True
        if self.updates.are_outsized:  # Such a run falls back to a loss that looks calm, and stays.
            return self._has_learned_well()
        return (
            median(self._loss.recent[-2 * STREAK :])
            <= 1.1 * episode.loss_before + self._loss.scatter
        )

    def _is_flat(self) -> bool:
        if self._seen.steps < _STALL_AFTER or not self._loss.is_usable:
            return False
        (gain, error), least = self._loss.gain_and_error, 0.02 * self._loss.start
        if self._seen.is_flat:  # Only a fall beyond doubt ends it, or noise would do so often.
            return gain - 3 * error < least
        if self.updates.are_negligible:
            return gain < max(least, error)
        return gain + 3 * error < least

    def _has_learned_well(self) -> bool:
        return self._loss.is_usable and self._loss.level < self._loss.first[0] / 4

    def verdict(self) -> Verdict:
        for rule in (
            self._diverged,
            self._policy_diverged,
            self._unstable,
            self._overfitted,
            self._stalled,
        ):
            if verdict := rule():
                return verdict
        if self._seen.steps < LEAST_STEPS:
            return Verdict(name="unknown", evidence=f"It takes {LEAST_STEPS} steps to judge a run.")
        if self._reward.recent:
            return Verdict(name="healthy", evidence=self._reward.summary)
        if not self._loss.recent:
            return Verdict(
                name="unknown", evidence="The gradient shows no trouble, but no loss was given."
            )
        evidence = f"The loss went from about {self._loss.start:.3g} to {self._loss.level:.3g}."
        return Verdict(name="healthy", evidence=evidence)

    def _diverged(self) -> Verdict | None:
        if not ((episode := self._episode) and episode.is_confirmed):
            return None
        if math.isfinite(episode.peak):
            evidence = f"The loss rose from {episode.loss_before:.3g} to {episode.peak:.3g}."
        else:
            evidence = (
                f"The loss or its gradient was not finite for {STREAK} or more steps in a row."
            )
        # A loss that rises before it has really fallen is driven up by the first updates.
        is_early = (
            math.isfinite(episode.peak)
            and episode.step <= 64
            and (episode.loss_before or 0) > self._loss.first[0] / 2
        )
        blames_rate = self.updates.are_outsized or (is_early and self.updates.are_large)
        began = episode.step
        if is_early and self.updates.outsized_since:  # The loss took some steps to show it.
            began = min(began, self.updates.outsized_since)
        return self._with_cause("diverged", began, evidence, blames_rate=blames_rate)

    def _policy_diverged(self) -> Verdict | None:
        updates = self.updates
        if divergence := self._reward.divergence():
            return self._with_cause("diverged", *divergence, blames_rate=updates.are_large)
        if self._reward.recent and updates.swamp_the_weights:
            evidence = f"The weights have grown {updates.growth:.3g} times."
            return self._with_cause("unstable", updates.outsized_since, evidence, blames_rate=True)
        return None

    def _unstable(self) -> Verdict | None:
        seen, updates = self._seen, self.updates
        if updates.swamp_the_weights and self._loss.is_usable and not self._has_learned_well():
            evidence = (
                f"The weights have grown {updates.growth:.3g} times, and the loss is still "
                f"{self._loss.level:.3g}."
            )
            return self._with_cause("unstable", updates.outsized_since, evidence, blames_rate=True)
        if len(seen.incidents) >= _MOST_INCIDENTS:
            step = seen.incidents[0]
            evidence = (
                f"{len(seen.incidents)} incidents in {_INCIDENT_WINDOW} steps have no sample "
                "that accounts for them."
            )
        elif seen.large_norms_since and seen.large_norms_since[1] >= STREAK:
            step, evidence = (
                seen.large_norms_since[0],
                "The gradient norm is over 100 times its first level.",
            )
        else:
            return None
        return self._with_cause("unstable", step, evidence, blames_rate=updates.are_outsized)

    def _with_cause(
        self, name: str, step: int | None, evidence: str, *, blames_rate: bool
    ) -> Verdict:
        cause = fix = None
        if blames_rate:
            cause = (
                "The learning rate is likely too high: one step changed the weights by "
                f"{self.updates.largest_ratio:.1%}."
            )
        elif self._seen.attention_logit >= _DAMAGING_ATTENTION_LOGIT:
            cause = (
                f"Attention logits have grown to {self._seen.attention_logit:.3g}, as they do when "
                "the learning rate is too high."
            )
        if cause and (rate := self.updates.safer_rate):
            fix = f"{self.rate_key}={rate:g}"
        return Verdict(name=name, step=step, evidence=evidence, cause=cause, fix=fix)

    def _overfitted(self) -> Verdict | None:
        seen = self._seen
        if seen.best_validation is None or seen.last_validation is None or self._reward.recent:
            return None
        (step, best), last = seen.best_validation, seen.last_validation
        if best < 0 or last <= best + max(best / 2, seen.first_validation / 4):
            return None
        evidence = f"The validation loss rose from {best:.3g} to {last:.3g}."
        cause = None
        if (
            math.isfinite(last)
            and self.is_calm
            and self._loss.is_usable
            and self._loss.level < best
        ):
            cause = (
                "The training loss is lower than that, so the model likely overfits: stop near "
                "that step, or add data."
            )
        return Verdict(name="diverged", step=step, evidence=evidence, cause=cause)

    def _stalled(self) -> Verdict | None:
        zeros, loss = self._seen.zero_norms_since, self._loss
        if zeros and zeros[1] >= 20 and loss.is_usable and loss.level > 1e-3:
            return Verdict(
                name="stalled",
                step=zeros[0],
                evidence="The gradient is exactly zero.",
                cause="The loss ignores the trained weights, or the activations are saturated.",
            )
        if not self._seen.is_flat:
            return None
        cause, fix = self.updates.why_too_small(self.rate_key)
        evidence = f"The loss has stayed near {loss.start:.3g}."
        return Verdict(name="stalled", step=1, evidence=evidence, cause=cause, fix=fix)

    def state_dict(self) -> dict[str, Any]:
        parts: dict[str, Any] = {
            "seen": self._seen,
            "loss": self._loss,
            "updates": self.updates,
            "reward": self._reward,
        }
        return {name: asdict(part) for name, part in parts.items()} | {
            "episode": self._episode and asdict(self._episode)
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """An empty `state`, from before there was a verdict, starts afresh."""
        state = copy.deepcopy(state)
        self._seen, self._loss = _Seen(**state.get("seen", {})), LossTrend(**state.get("loss", {}))
        self.updates = UpdateEvidence(**state.get("updates", {}))
        self._reward = RewardTrend(**state.get("reward", {}))
        self._episode = _Episode(**state["episode"]) if state.get("episode") else None
