"""The gradient noise scale (McCandlish et al. 2018, appendix A.1), for groups of unequal size.

A group k is one micro-batch on one rank, with n_k targets and the summed gradient s_k. Let
P = sum |s_k|^2, Q = |sum s_k|^2, N = sum n_k and M = sum n_k^2. Groups are independent, so

    E[Q - P] = (N^2 - M) |G|^2        E[P] = M |G|^2 + N trace

and the noise scale is trace / |G|^2. Each term is averaged over steps before any division.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from torchtune_gradnorm.errors import SettingError

# Step t weighs about t^3. The average then forgets the start of training and follows the run as
# it changes, yet its error keeps falling, which a fixed decay would not allow.
RECENCY = 3
LEAST_STEPS = 8  # With fewer steps, the estimate of the standard error is too uncertain.


class GroupSums(NamedTuple):
    """Sums over a step's groups. `hooked_squares` is in the units of each backward pass."""

    hooked_squares: float
    groups: float
    weight: float
    weight_squares: float
    tokens: float
    samples: float
    ranks: float  # The data-parallel ranks, whose gradients are averaged.


class NoiseScale:
    """Weighted means and covariances of (Q - P, N^2 - M, P, M, N, tokens, samples)."""

    def __init__(self) -> None:
        self._steps = 0
        self._weight_squares = 0.0  # Of the steps' weights, which add up to 1.
        self._mean = torch.zeros(7, dtype=torch.float64, device="cpu")
        self._covariance = torch.outer(self._mean, self._mean)

    def observe(self, sums: GroupSums, norm: float) -> None:
        """`norm` is that of the step's gradient, (sum s_k) / N."""
        if round(sums.groups) < 2:
            if self._steps:  # A short last step of an epoch.
                return
            raise SettingError(
                f"log_noise_scale=True needs two or more micro-batches a step, and got "
                f"{round(sums.groups)}: accumulate gradients or use more ranks, and call "
                "monitor.add_micro_batch(tokens) for each."
            )
        n, m = sums.weight, sums.weight_squares
        p, q = sums.hooked_squares * (n / sums.ranks) ** 2, (norm * n) ** 2
        observed = self._mean.new_tensor([q - p, n * n - m, p, m, n, sums.tokens, sums.samples])

        self._steps += 1
        share = (RECENCY + 1) / (self._steps + RECENCY)
        deviation = observed - self._mean
        self._mean += share * deviation
        self._covariance.addr_(deviation, deviation, beta=1 - share, alpha=share * (1 - share))
        self._weight_squares = self._weight_squares * (1 - share) ** 2 + share**2

    def metrics(self) -> dict[str, float]:
        cross, pairs, p, m, n, tokens, samples = self._mean.tolist()
        if pairs <= 0:
            return {}
        grad_sq = cross / pairs
        trace = (p - grad_sq * m) / n
        metrics = {"noise_scale/grad_sq": grad_sq, "noise_scale/trace": trace}
        if self._steps < 2 or not grad_sq or not trace:
            return metrics

        # The delta method: the slopes of log |G|^2 and log trace in each of the means.
        grad_sq_slopes = self._mean.new_tensor([1 / cross, -1 / pairs, 0, 0, 0, 0, 0])
        trace_slopes = self._mean.new_tensor([0, 0, 1, -grad_sq, -trace, 0, 0])
        trace_slopes = (trace_slopes - m * grad_sq * grad_sq_slopes) / (n * trace)
        metrics["noise_scale/rel_error"] = self._error(trace_slopes - grad_sq_slopes)
        has_signal = grad_sq > 0 and self._error(grad_sq_slopes) < 0.5
        if has_signal and trace > 0 and self._steps >= LEAST_STEPS:
            if tokens:  # A framework may know its samples alone.
                metrics["noise_scale/tokens"] = trace / grad_sq * tokens / n
            metrics["noise_scale/samples"] = trace / grad_sq * samples / n
        return metrics

    def _error(self, slopes: torch.Tensor) -> float:
        """The standard error of a function of the means that has these slopes."""
        variance = max(float(slopes @ self._covariance @ slopes), 0.0)
        return math.sqrt(variance * self._weight_squares / (1 - self._weight_squares))

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self._steps,
            "weight_squares": self._weight_squares,
            "mean": self._mean.tolist(),
            "covariance": self._covariance.tolist(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps, self._weight_squares = state["steps"], state["weight_squares"]
        self._mean = self._mean.new_tensor(state["mean"])
        self._covariance = self._mean.new_tensor(state["covariance"])
