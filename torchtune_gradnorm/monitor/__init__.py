"""Measuring, judging and clipping gradients, on torch alone."""

from torchtune_gradnorm.monitor.monitor import GradMonitor
from torchtune_gradnorm.monitor.norms import clip_grad_norm_, get_total_norm
from torchtune_gradnorm.monitor.reduce.means import Mean
from torchtune_gradnorm.monitor.result import StepResult
from torchtune_gradnorm.monitor.source import GradientSource

__all__ = [
    "GradMonitor",
    "GradientSource",
    "Mean",
    "StepResult",
    "clip_grad_norm_",
    "get_total_norm",
]
