"""Judging reinforcement learning, whose loss need not fall, by its reward and its KL."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Any

_WINDOW, _SCATTER_WINDOW = 7, 64
_KL_JUMP = 1.0  # Nats a token, from one batch of responses to the next.


@dataclass
class RewardTrend:
    """Several steps may train on one batch of responses, so repeated values count once.

    Attributes:
        best: The highest median that `recent` has had, at step `best_step`.
        kl_jump: The step at which the KL jumped, and its value before, until it is back.
    """

    first: list[float] = field(default_factory=list)
    recent: list[float] = field(default_factory=list)
    changes: list[float] = field(default_factory=list)
    best: float | None = None
    best_step: int = 0
    kl: float = 0.0
    kl_jump: list[float] | None = None

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        """From the keys of torchtune's PPO or of TRL's GRPO. Other steps add nothing."""
        reward = metrics.get("scores" if "rlhf_reward" in metrics else "reward")
        if reward is None or not math.isfinite(reward):
            return
        # PPO adds its KL up over a response, and counts its length from 0.
        kl = metrics.get("kl", math.nan) / (metrics.get("response_lengths", 0) + 1)
        if math.isfinite(kl):
            if not self.kl_jump and self.recent and abs(kl) - self.kl > _KL_JUMP:
                self.kl_jump = [step, self.kl]
            elif self.kl_jump and abs(kl) < self.kl_jump[1] + _KL_JUMP / 2:
                self.kl_jump = None
            self.kl = abs(kl)
        if self.recent[-1:] == [reward]:
            return
        self.changes = [*self.changes, *(abs(reward - last) for last in self.recent[-1:])]
        self.changes, self.recent = (
            self.changes[-_SCATTER_WINDOW:],
            [*self.recent, reward][-_WINDOW:],
        )
        self.first = [*self.first, reward][:_WINDOW]
        if len(self.recent) == _WINDOW and (self.best is None or self.level > self.best):
            self.best, self.best_step = self.level, step

    @property
    def level(self) -> float:
        return median(self.recent)

    @property
    def summary(self) -> str:
        return f"The reward went from {self.first[0]:.3g} to about {self.level:.3g}."

    def divergence(self) -> tuple[int, str] | None:
        """The step where it began, and the evidence."""
        if self.kl_jump:
            step, before = self.kl_jump
            jump = f"jumped from {before:.3g} to {self.kl:.3g} a token"
            return int(step), f"The KL from the reference model {jump}."
        if self.best is None:
            return None
        gain, scatter = self.best - median(self.first), median(self.changes) / 0.954
        if self.best - self.level > max(gain / 2, 5 * scatter, abs(self.best) / 10):
            return self.best_step, f"The reward fell from {self.best:.3g} to {self.level:.3g}."
        return None
