"""From a step's reduced sums to the values that are logged about its gradient."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchtune_gradnorm.monitor.guards import Decision
from torchtune_gradnorm.monitor.names import Layers
from torchtune_gradnorm.monitor.noise_scale import GroupSums, NoiseScale
from torchtune_gradnorm.monitor.options import Options
from torchtune_gradnorm.monitor.reduce.index import ParameterIndex
from torchtune_gradnorm.monitor.reduce.step import GlobalStep
from torchtune_gradnorm.monitor.reduce.sums import ABS_SUM, SQUARES


class GradientMetrics:
    """It keeps what spans steps: the noise scale's averages, and the largest norm since a log."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._largest_since_log = 0.0
        self._noise = NoiseScale()

    def of_norm(self, norm: float, decision: Decision) -> dict[str, float]:
        if math.isnan(norm) or norm > self._largest_since_log:
            self._largest_since_log = norm
        options, metrics = self._options, {}
        if options.log_grad_norm:
            metrics["grad_norm"] = norm
            if options.log_every_n_steps > 1:
                metrics["grad_norm_max"] = self._largest_since_log
        if options.clip_grad_norm is not None or options.on_grad_spike == "clip":
            metrics["clip_factor"] = decision.factor
        return metrics

    def of_noise(self, sums: GroupSums, norm: float) -> dict[str, float]:
        self._noise.observe(sums, norm)
        return self._noise.metrics()

    def mark_logged(self) -> None:
        self._largest_since_log = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {
            "largest_since_log": self._largest_since_log,
            "noise_scale": self._noise.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._largest_since_log = state["largest_since_log"]
        self._noise.load_state_dict(state["noise_scale"])


def layer_metrics(reduced: GlobalStep, index: ParameterIndex, layers: Layers) -> dict[str, float]:
    assert reduced.sums is not None and reduced.maxima is not None
    sizes = layers.pooled(index.sizes).clamp(min=1)
    return layers.named(
        {
            "l2_norm/grad": layers.pooled(reduced.sums[:, SQUARES]).sqrt(),
            "abs_mean/grad": layers.pooled(reduced.sums[:, ABS_SUM]) / sizes,
            "abs_max/grad": layers.pooled(reduced.maxima, "amax"),
        }
    ) | _expert_metrics(reduced, index)


def _expert_metrics(reduced: GlobalStep, index: ParameterIndex) -> dict[str, float]:
    """For each stack of experts, over all ranks that hold a part of it."""
    if reduced.sums is None or reduced.expert_sums is None:
        return {}
    parts: dict[str, list[Tensor]] = {}
    for row, norms in index.stacks.norms(reduced.expert_sums, reduced.sums[:, SQUARES]):
        parts.setdefault(index.names[row], []).append(norms)
    metrics = {}
    for name, norms in zip(parts, map(torch.cat, parts.values()), strict=True):
        metrics[f"l2_norm/expert_min/{name}"] = float(norms.min())
        metrics[f"l2_norm/expert_max/{name}"] = float(norms.max())
        metrics[f"idle_experts/{name}"] = float((norms == 0).sum())
    return metrics
