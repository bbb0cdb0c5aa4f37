"""How far a noisy series stands above the best level that it has reached."""

import math
from dataclasses import dataclass, field
from statistics import median

_START_WINDOW = 8
_LEVEL_WINDOW = 31
_SCATTER_WINDOW = 64


@dataclass
class LossTrend:
    """High losses stay out of the level and the scatter, so that they cannot hide themselves.

    Attributes:
        first: The run's first losses.
        recent: The latest that were not high.
        changes: The differences between neighbours among those.
        best: The lowest median that `recent` has had.
    """

    first: list[float] = field(default_factory=list)
    recent: list[float] = field(default_factory=list)
    changes: list[float] = field(default_factory=list)
    best: float | None = None

    @property
    def start(self) -> float:
        return median(self.first)

    @property
    def level(self) -> float:
        return median(self.recent)

    @property
    def scatter(self) -> float:
        """One standard deviation. Two normal draws differ by a median of 0.954 of them."""
        return median(self.changes) / 0.954 if self.changes else 0.0

    @property
    def is_usable(self) -> bool:
        """A loss that starts near zero or turns negative, as in RL, need not fall."""
        return bool(self.first) and self.first[0] > 1e-3 and min(self.recent) >= 0

    @property
    def ceiling(self) -> float:
        """Above this a loss is high."""
        if not self.is_usable:
            return math.inf
        if self.best is None:  # Too few to know the scatter.
            return max(self.first) * (4 if len(self.first) < 3 else 2)
        return self.best + max(self.best, self.start / 4, 6 * self.scatter)

    @property
    def gain_and_error(self) -> tuple[float, float]:
        """How far the level has fallen, and the standard error of a difference of those medians."""
        error = 1.25 * self.scatter * math.sqrt(1 / len(self.first) + 1 / len(self.recent))
        return self.start - self.level, error

    def add(self, loss: float) -> None:
        if self.recent:
            self.changes = [*self.changes[1 - _SCATTER_WINDOW :], abs(loss - self.recent[-1])]
        self.recent = [*self.recent[1 - _LEVEL_WINDOW :], loss]
        if len(self.first) < _START_WINDOW:
            self.first = [*self.first, loss]
        elif self.best is None or len(self.recent) < _LEVEL_WINDOW:
            self.best = self.level
        else:
            self.best = min(self.best, self.level)
