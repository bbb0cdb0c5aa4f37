"""Running a Trainer's micro-batches again, where that is possible."""

import copy
from collections.abc import Callable
from typing import Any

from transformers import Trainer


def replay_of(
    trainer: Trainer, training_step: Callable[..., Any], model: Any, inputs: Any, count: Any
) -> Callable[[], None]:
    """Make it before the micro-batch runs, since a Trainer may pop the labels from `inputs`."""
    inputs, is_last = copy.copy(inputs), trainer.accelerator.sync_gradients

    def run_again() -> None:
        trainer.accelerator.sync_gradients = is_last  # A subclass may act on the last one alone.
        training_step(model, inputs, count)

    return run_again


def cannot_replay(trainer: Trainer) -> str | None:
    """The reason, as `origin["not_replayed"]` gives it."""
    if trainer.is_deepspeed_enabled:
        return "deepspeed"
    if trainer.accelerator.scaler:
        return "loss_scaler"
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    if (
        trainer.args.n_gpu > 1  # DataParallel runs copies of the model in threads.
        or (layout and layout.cp_enabled)  # It splits the inputs in place.
        or type(trainer)._prepare_inputs is not Trainer._prepare_inputs  # It may generate them.
    ):
        return "trainer"
    return None
