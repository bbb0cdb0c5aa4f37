"""Telling a spike in the gradient norm from its usual scatter."""

import math
from collections import deque
from collections.abc import Mapping
from statistics import median
from typing import Any

WARM_UP = 16  # Norms seen before the first verdict.
LEVEL_WINDOW = 24
SCATTER_WINDOW = 128
DEVIATIONS = 5.0
NEW_LEVEL_AFTER = 5  # Spikes in a row.


class SpikeDetector:
    """A norm is a spike if it is both `least_ratio` times and DEVIATIONS above its baseline.

    Norms scatter by factors, so it works on their logarithms. The baseline is the median of the
    latest ones. The deviation comes from the median change between neighbours, which a trend
    hardly widens. Spikes enter neither, unless they come in a row and so are the new level.
    """

    def __init__(self, least_ratio: float = 5.0) -> None:
        self._least_ratio = least_ratio
        self._level: deque[float] = deque(maxlen=LEVEL_WINDOW)
        self._changes: deque[float] = deque(maxlen=SCATTER_WINDOW)
        self._streak: list[float] = []

    @property
    def baseline(self) -> float | None:
        return math.exp(median(self._level)) if len(self._changes) + 1 >= WARM_UP else None

    def observe(self, norm: float) -> bool:
        """Take in a finite norm, and say whether it is a spike."""
        if norm == 0:
            return False
        if (baseline := self.baseline) and math.log(norm / baseline) > self._margin():
            self._streak.append(math.log(norm))
            if len(self._streak) == NEW_LEVEL_AFTER:
                self._level = deque(self._streak, maxlen=LEVEL_WINDOW)
                self._streak = []
            return True
        if self._level:
            self._changes.append(abs(math.log(norm) - self._level[-1]))
        self._level.append(math.log(norm))
        self._streak = []
        return False

    def _margin(self) -> float:
        # Two normal draws differ by a median of 0.954 deviations.
        return max(math.log(self._least_ratio), DEVIATIONS * median(self._changes) / 0.954)

    def state_dict(self) -> dict[str, Any]:
        return {"level": [*self._level], "changes": [*self._changes], "streak": [*self._streak]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._level = deque(state["level"], maxlen=LEVEL_WINDOW)
        self._changes = deque(state["changes"], maxlen=SCATTER_WINDOW)
        self._streak = list(state["streak"])
