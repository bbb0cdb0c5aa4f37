"""What the optimizer's updates, measured on a few steps, say about the learning rate."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import hypot, isfinite
from statistics import median
from typing import Any

ROUNDING_FIX = "update_rounding=stochastic"

_OUTSIZED, _LARGE, _TINY = 0.1, 0.003, 1e-5  # Of a weight's norm, in one step.
_EARLY_STEPS = 128
_LEAST_TENSORS = 8  # A toy model may well cross its own norm in a few steps.
# These start at or near zero, so that their first updates are rightly as large as they are.
_ADAPTER = re.compile("lora|adapter|prompt")


def is_sampled(step: int) -> bool:
    """Steps 4, 8, 16 and so on: a dozen in a long run."""
    return step >= 4 and step & (step - 1) == 0


def summary(metrics: Mapping[str, float], lr: float | None) -> dict[str, Any]:
    """The body of an `updates` record, from a step's optimizer metrics."""

    def values(prefix: str) -> list[float]:
        return [
            value for key, value in metrics.items() if key.startswith(prefix) and isfinite(value)
        ]

    ratios, names = values("update_ratio/"), [k for k in metrics if k.startswith("l2_norm/param/")]
    return {
        "lr": lr,
        "weight_norm": hypot(*values("l2_norm/param/")),
        "update_ratio": median(ratios) if ratios else None,
        "update_lost_fraction": metrics.get("update_lost_fraction"),
        "is_comparable": len(names) >= _LEAST_TENSORS and not _has_adapters(names),
    }


def _has_adapters(names: Iterable[str]) -> bool:
    return any(_ADAPTER.search(name) for name in names)


@dataclass
class UpdateEvidence:
    """`largest_ratio` is the largest that the median layer's update over its weight has been."""

    lr: float | None = None
    first_norm: float = 0.0
    growth: float = 1.0
    largest_ratio: float | None = None
    largest_at: int | None = None
    lost_fraction: float | None = None
    can_round: bool = False
    outsized_since: int | None = None

    def add(self, step: int, summary: Mapping[str, Any]) -> None:
        self.lr, self.lost_fraction = summary["lr"], summary["update_lost_fraction"]
        self.can_round |= summary.get("can_round", False)
        self.first_norm = self.first_norm or summary["weight_norm"] or 0.0
        if self.first_norm and summary["weight_norm"]:
            self.growth = max(self.growth, summary["weight_norm"] / self.first_norm)
        if (ratio := summary["update_ratio"]) is not None:
            if ratio >= (self.largest_ratio or 0.0):
                self.largest_ratio, self.largest_at = ratio, step
            # A long warm-up keeps each step smaller, and ends in the same place.
            has_swollen = step <= _EARLY_STEPS and self.growth >= 3
            if (ratio >= _OUTSIZED or has_swollen) and summary["is_comparable"]:
                self.outsized_since = self.outsized_since or self.largest_at

    @property
    def are_outsized(self) -> bool:
        return self.outsized_since is not None

    @property
    def are_large(self) -> bool:
        """For a model that is trained already. From scratch, this much is usual."""
        return (self.largest_ratio or 0.0) >= _LARGE

    @property
    def are_negligible(self) -> bool:
        """A model that loses 98% of its updates still learns, slowly."""
        is_tiny = self.largest_ratio is not None and self.largest_ratio < _TINY
        return is_tiny or (self.lost_fraction or 0.0) >= 0.999

    @property
    def swamp_the_weights(self) -> bool:
        return self.are_outsized and self.growth >= 1.5

    @property
    def safer_rate(self) -> float | None:
        """A tenth. Once the updates are as large as the weights, their ratio no longer tells how
        far off the rate is, and a usual one is the better guess."""
        if not self.lr:
            return None
        is_far_off = self.are_outsized and (self.largest_ratio or 0.0) > 0.2
        return float(f"{min(self.lr / 10, 1e-3) if is_far_off else self.lr / 10:.1g}")

    def why_too_small(self, rate_key: str) -> tuple[str | None, str | None]:
        """The cause and the fix, if the updates cannot be moving the weights."""
        if self.largest_ratio is not None and self.largest_ratio < _TINY:
            cause = (
                "The learning rate is likely too low: no measured step changed the weights by "
                f"more than {self.largest_ratio:.0e}."
            )
            factor = min(1e-3 / self.largest_ratio, 1e6) if self.largest_ratio else 0
            return cause, f"{rate_key}={self.lr * factor:.1g}" if self.lr and factor else None
        if (self.lost_fraction or 0.0) >= 0.95:
            cause = f"{self.lost_fraction:.0%} of the updates are lost to rounding."
            return cause, ROUNDING_FIX if self.can_round else None
        return None, None
