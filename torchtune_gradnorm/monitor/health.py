"""Keeping a live run's verdict: its evidence, its warnings and its records."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torchtune_gradnorm.analysis import updates
from torchtune_gradnorm.analysis.judge import Judge
from torchtune_gradnorm.monitor.journal import Journal
from torchtune_gradnorm.monitor.result import StepResult
from torchtune_gradnorm.records.verdict import Verdict

_STORE_EVERY = 100  # Steps. A verdict that changes is stored at once.


class Health:
    """`action` is `on_divergence`. It works from reduced values, so all ranks judge alike."""

    def __init__(self, action: str, journal: Journal) -> None:
        self._action, self._journal = action, journal
        self._has_named_rounding = False
        self.judge = Judge()
        self.verdict: Verdict = self.judge.verdict()

    def add_step(self, result: StepResult, sample_updates: Callable[[], Mapping[str, Any]]) -> None:
        """`sample_updates` costs a read of the optimizer's state, and is called on a few steps."""
        is_due = updates.is_sampled(result.step) or self.judge.has_jumped(
            result.metrics.get("loss"), result.norm
        )
        if is_due and self._action != "ignore" and not result.skipped:
            self.judge.updates.add(result.step, summary := sample_updates())
            self._journal.record_other("updates", result.step, summary)
            self._warn_of_lost_updates()
        incident = result.incident
        is_unexplained = bool(incident and incident.kind != "loss" and not incident.culprit)
        self.judge.add_step(result.step, result.metrics, result.norm, has_incident=is_unexplained)
        self._update(result.step)

    def add_validation_loss(self, step: int, loss: float) -> None:
        self.judge.add_validation_loss(step, loss)
        self._update(step)

    def _warn_of_lost_updates(self) -> None:
        evidence = self.judge.updates
        lost = evidence.lost_fraction or 0.0
        if lost >= 0.5 and evidence.can_round and not self._has_named_rounding:
            self._has_named_rounding = True
            self._journal.warn(
                f"warning: {lost:.0%} of the updates are too small to change a bf16 weight, and "
                f"are lost. To keep them, set {updates.ROUNDING_FIX}."
            )

    def _update(self, step: int) -> None:
        self.judge.rate_key = self._journal.facts.get("rate_key", "lr")
        before, now = self.verdict, self.judge.verdict()
        self.verdict = self._journal.verdict = now
        has_changed = (now.name, bool(now.cause)) != (before.name, bool(before.cause))
        if has_changed or step % _STORE_EVERY == 0 or step == 1:
            self._journal.record_other("verdict", step, dataclasses.asdict(now))
        if has_changed and self._action != "ignore":
            if now.is_trouble:
                self._journal.warn(f"warning: at step {step} the run's verdict is {now.describe()}")
            elif before.is_trouble:
                self._journal.warn(f"By step {step} the run has recovered.")

    def state_dict(self) -> dict[str, Any]:
        return {"health": self.judge.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.judge.load_state_dict(state.get("health", {}))
        self.verdict = self._journal.verdict = self.judge.verdict()
