"""Whether a Trainer's step can be run again."""

from transformers import Trainer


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
