"""Exact gradient norms, guards and metrics for a DeepSpeed engine."""

from torchtune_gradnorm.deepspeed.attachment import attach

__all__ = ["attach"]
