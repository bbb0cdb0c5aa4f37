"""What the noise scale needs to know of a Trainer's micro-batches."""

from collections.abc import Mapping
from typing import Any

import torch

from torchtune_gradnorm.monitor import GradMonitor
from torchtune_gradnorm.parsing import refusal


def refuse_unfit_for_noise_scale(trainer: Any) -> None:
    args, layout = trainer.args, getattr(trainer.accelerator, "parallelism_config", None)
    sharding = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    fixes = {
        "an expert's gradient mixes the batches of several ranks; set ep_size=1": (
            (getattr(sharding, "ep_size", None) or 1) > 1
        ),
        "it compares micro-batches; set gradient_accumulation_steps=2 and halve the batch size": (
            args.gradient_accumulation_steps * args.world_size // trainer.get_tp_size() < 2
        ),
        "ranks must weigh tokens alike; set average_tokens_across_devices=True": (
            args.world_size > 1 and not args.average_tokens_across_devices
        ),
        "DataParallel hides each GPU's gradient; launch with torchrun": args.n_gpu > 1,
        "a sequence split over ranks is no independent group; turn that off": (
            layout and (layout.cp_enabled or layout.sp_enabled)
        ),
    }
    for fix in filter(fixes.get, fixes):
        raise refusal("log_noise_scale", True, f"{fix}.")


def add_micro_batch(
    monitor: GradMonitor, trainer: Any, inputs: Any, *, counts_tokens: bool
) -> None:
    """`counts_tokens` says whether the Trainer has counted the step's targets."""
    labels = (
        inputs.get("shift_labels", inputs.get("labels")) if isinstance(inputs, Mapping) else None
    )
    if not isinstance(labels, torch.Tensor):
        fix = "the batches have no labels, so we cannot tell what each weighs; turn it off."
        raise refusal("log_noise_scale", True, fix)
    shifts = "shift_labels" not in inputs and trainer._loss_shifts_labels
    tokens = int((labels[..., 1:] if shifts else labels).ne(-100).sum())
    # Without a token count the Trainer gives each micro-batch the same share of the loss.
    by_tokens = counts_tokens and trainer.loss_is_scaled_for_ga is not False
    weight = tokens if by_tokens else trainer.args.per_device_train_batch_size
    # A padding-free batch is one row, in which each sample starts at position 0.
    starts = inputs.get("position_ids") if len(labels) == 1 else None
    samples = len(labels) if starts is None else int(starts.eq(0).sum())
    monitor.add_micro_batch(tokens, samples, weight=weight)
