"""What a Trainer's set-up rules out. It is known, and so refused, at `attach`."""

from collections.abc import Mapping
from typing import Any

import transformers
from transformers import Trainer

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.hf.micro_batches import refuse_unfit_for_noise_scale
from torchtune_gradnorm.monitor.activations import COMPILE_FIX
from torchtune_gradnorm.monitor.options import Options
from torchtune_gradnorm.parsing import refusal

_TRAINER_KEYS = {"clip_grad_norm": "max_grad_norm", "log_every_n_steps": "logging_steps"}


def checked_options(keywords: Mapping[str, Any]) -> Options:
    """Refuses what no Trainer can have."""
    for key, theirs in _TRAINER_KEYS.items():
        if key in keywords:
            raise refusal(key, keywords[key], f"set {theirs} in TrainingArguments instead.")
    options = Options.from_keywords(keywords)
    options.refuse_rollback()
    return options


def refuse_unfit(trainer: Trainer, keywords: Mapping[str, Any]) -> None:
    options = checked_options(keywords)
    # The monitor-only install takes whatever transformers it finds.
    if not (hasattr(trainer, "_loss_shifts_labels") and hasattr(trainer, "loss_is_scaled_for_ga")):
        raise SettingError(
            f"This Trainer, of transformers {transformers.__version__}, does not say how it "
            "weighs its loss: install transformers 5.27 or newer."
        )
    if options.log_noise_scale:
        _refuse_unlabelled_batches(trainer)
        refuse_unfit_for_noise_scale(trainer)
    if options.log_activations and trainer.args.torch_compile:
        raise refusal("log_activations", True, COMPILE_FIX)
    if options.log_activations and trainer.args.n_gpu > 1:
        fix = "DataParallel runs copies of the model; launch with torchrun."
        raise refusal("log_activations", True, fix)
    if trainer.accelerator.scaler and options.on_grad_spike == "skip":
        fix = "the fp16 loss scaler cannot pass over a finite step; use clip, or bf16."
        raise refusal("on_grad_spike", "skip", fix)


def _refuse_unlabelled_batches(trainer: Trainer) -> None:
    """Of TRL's trainers only SFT has labels. Any other's show in its first batch alone."""
    of_trl = [kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")]
    if of_trl and "SFTTrainer" not in of_trl:
        fix = f"{of_trl[0]}'s loss is no mean over labelled tokens; turn it off."
        raise refusal("log_noise_scale", True, fix)
