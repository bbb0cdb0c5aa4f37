"""Ranking a dataset's rows by their loss, against the rows that were trained on at about that time.

docs/samples.md gives the rules.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

FAR_OUT = 8.0  # A score.
NEIGHBOURS = 96
_FIRST_GROUP_ENDS = (8, 16, 32, 56)  # The loss falls fastest at first, so these groups are smaller.
_LEAST_LOSS = 1e-3  # Smaller ones count as this, since their ratios mean nothing.
_LEAST_DEVIATION = 0.1  # Of the logarithm. Rows that are all alike must not magnify a trifle.
_LOG_RANGE = 256.0  # Wider than the logarithms of float32 values can lie apart.


@dataclass(frozen=True)
class Suspect:
    """A row, at the visit where it stood furthest out. `usual_loss` is its neighbours' median."""

    index: int
    step: int
    loss: float
    max_loss: float
    targets: int
    usual_loss: float
    score: float

    @property
    def is_far_out(self) -> bool:
        return self.score >= FAR_OUT


class Ranking:
    """`visits` has the columns that `SampleStore.read` gives."""

    def __init__(self, visits: Mapping[str, np.ndarray]) -> None:
        self._visits = visits
        steps, is_broken = visits["step"], ~np.isfinite(visits["loss"]) & (visits["targets"] > 0)
        is_sound = np.isfinite(visits["loss"]) & (visits["targets"] > 0)
        self.scores = np.full(len(steps), -np.inf, np.float32)
        self._usual = np.full(len(steps), np.nan, np.float32)
        if is_sound.any():
            timeline = _Timeline(steps[is_sound])
            scores, self._usual[is_sound] = timeline.deviations(visits["loss"][is_sound])
            largest = visits["max_loss"][is_sound]
            if np.isfinite(largest).all():
                # A row that repeats itself is far too easy on average, yet has one hard token.
                np.abs(scores, out=scores)
                scores += timeline.deviations(largest)[0]
            else:  # A preference pair has one loss.
                scores *= 2
            self.scores[is_sound] = timeline.without_bad_steps(scores)
        self.scores[_lone(is_broken)] = np.inf

    @property
    def far_out(self) -> int:
        """How many rows are."""
        return len(np.unique(self._visits["index"][self.scores >= FAR_OUT]))

    def top(self, count: int) -> list[Suspect]:
        indices, wanted = self._visits["index"], count
        while True:  # A row has a visit in each epoch, so it may take more visits than rows.
            wanted = min(4 * wanted, len(indices))
            least = np.partition(self.scores, -wanted)[-wanted] if wanted else 0
            best = np.flatnonzero((self.scores >= least) & (self.scores > -np.inf))
            best = best[np.argsort(-self.scores[best], kind="stable")]
            firsts = np.sort(np.unique(indices[best], return_index=True)[1])
            if len(firsts) >= count or wanted == len(indices):
                return list(map(self._suspect, best[firsts[:count]]))

    def _suspect(self, at: int) -> Suspect:
        stored = {name: column[at].item() for name, column in self._visits.items()}
        return Suspect(**stored, usual_loss=self._usual[at].item(), score=self.scores[at].item())


class _Timeline:
    """Visits in the order of their steps, in groups of whole steps."""

    def __init__(self, steps: np.ndarray) -> None:
        self._size = len(steps)
        self._step_starts = np.flatnonzero(np.r_[True, steps[1:] != steps[:-1]])
        self._step_sizes = np.diff(self._step_starts, append=self._size)
        wide = np.arange(NEIGHBOURS, self._size - NEIGHBOURS // 2, NEIGHBOURS)
        narrow = [end for end in _FIRST_GROUP_ENDS if 3 * end <= 2 * self._size]
        self._wide, self._narrow = self._starts_near(wide), self._starts_near(np.r_[narrow, wide])

    def deviations(self, losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Robust z-scores of the logarithms, and the usual loss at each visit."""
        logs = np.log(np.maximum(losses, _LEAST_LOSS))
        level = self._running_median(logs, self._narrow)
        logs -= level
        deviation = 1.4826 * self._running_median(np.abs(logs), self._wide)
        logs /= np.maximum(deviation, _LEAST_DEVIATION)
        return logs, np.exp(level)

    def without_bad_steps(self, scores: np.ndarray) -> np.ndarray:
        """If even a step's easiest row is hard, the cause is the weights and not the rows."""
        easiest = np.minimum.reduceat(scores, self._step_starts)
        means = np.add.reduceat(scores, self._step_starts) / self._step_sizes
        excess = np.where((self._step_sizes >= 3) & (easiest > 4), means, 0).astype(np.float32)
        return scores - np.repeat(excess, self._step_sizes)

    def _starts_near(self, places: np.ndarray) -> np.ndarray:
        steps = np.searchsorted(self._step_starts, np.r_[0, places], side="right") - 1
        return np.unique(self._step_starts[steps])

    def _running_median(self, values: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Each group's median, and between the groups' middles a straight line, step by step."""
        sizes = np.diff(starts, append=self._size)
        # One sort serves all groups, once each is lifted clear of the one before.
        lifts = np.arange(len(starts)) * _LOG_RANGE
        lifted = np.repeat(lifts, sizes)
        lifted += values
        lifted.sort()
        medians = (lifted[starts + (sizes - 1) // 2] + lifted[starts + sizes // 2]) / 2 - lifts
        del lifted
        at_steps = np.interp(self._step_starts + self._step_sizes / 2, starts + sizes / 2, medians)
        return np.repeat(at_steps.astype(np.float32), self._step_sizes)


def _lone(is_broken: np.ndarray) -> np.ndarray:
    """The visits whose loss is not finite, unless that is so for most of their neighbours too."""
    places = np.flatnonzero(is_broken)
    reach = min(NEIGHBOURS // 2, math.ceil(len(is_broken) / 2))
    near = np.searchsorted(places, places + reach) - np.searchsorted(places, places - reach)
    return places[near <= max(reach // 4, 1)]
