"""Seeing through the objects that Accelerate and Lightning put around an optimizer."""

from typing import Any

import torch
from torch.optim import Optimizer

from torchtune_gradnorm.errors import SettingError

# By name, so that none is imported. Other wrappers, such as Lookahead, change the update.
_WRAPPERS = {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}


def unwrapped(optimizer: Any) -> Optimizer:
    while any(kind.__name__ in _WRAPPERS for kind in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    if type(optimizer).__module__.startswith("deepspeed.runtime"):
        raise SettingError(
            "DeepSpeed keeps its gradients where GradMonitor cannot see them: use "
            "torchtune_gradnorm.deepspeed.attach(engine), or hf.attach for the Trainer."
        )
    return optimizer


def own_scaler(optimizer: Any) -> torch.amp.GradScaler | None:
    """The fp16 loss scaler that a wrapper's `step()` steps and updates."""
    strategy = getattr(optimizer, "_strategy", None)
    precision = getattr(strategy, "precision_plugin", None) or getattr(strategy, "precision", None)
    scaler = getattr(precision or optimizer, "scaler", None)
    return scaler if isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled() else None


def is_accumulating(optimizer: Any) -> bool:
    """Inside `accelerator.accumulate()`, `step()` does nothing until the last micro-batch."""
    return hasattr(optimizer, "gradient_state") and not optimizer.gradient_state.sync_gradients
