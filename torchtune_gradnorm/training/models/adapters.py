"""LoRA, DoRA and QLoRA: starting adapters alike on any number of ranks, and saving them."""

import math
from collections.abc import Callable
from typing import get_args

import torch
from torch import Tensor, nn
from torchtune import training
from torchtune.modules import peft

from torchtune_gradnorm.parsing import refusal
from torchtune_gradnorm.training.checkpoint.epoch_state import EpochCheckpoint
from torchtune_gradnorm.training.models.loading import Weights, full_weights, load_model
from torchtune_gradnorm.training.run import Run


def load_lora_model(
    run: Run, weights: Weights, *, prepare: Callable[[nn.Module], object] | None = None
) -> nn.Module:
    """Like `load_model`, with only the adapters trained. `weights` may lack them."""
    saved = weights.pop(training.ADAPTER_KEY, None)
    if isinstance(run.resumed, EpochCheckpoint) and not saved:
        fix = "the checkpoint has no adapter_model.pt, so it is not a LoRA run's; start without it."
        raise refusal("resume_from_checkpoint", True, fix)

    modules, choices = run.cfg.model.get("lora_attn_modules", []), get_args(peft.LORA_ATTN_MODULES)
    if not set(modules) <= set(choices):  # torchtune would pass over them, and fail when saving.
        fix = f"give a list in brackets, from [{','.join(choices)}]."
        raise refusal("model.lora_attn_modules", modules, fix)

    def add_adapters(model: nn.Module) -> None:
        if prepare:
            prepare(model)
        adapters = peft.get_adapter_params(model)
        if not adapters:
            fix = "it has no adapters; use its lora_ builder, or a full fine-tuning recipe."
            raise refusal("model", run.cfg.model._component_, fix)
        peft.set_trainable_params(model, adapters)
        weights[training.MODEL_KEY] |= saved or _new_adapters(adapters, run.seed)

    model = load_model(run, weights, prepare=add_adapters)
    if not saved:
        for module in model.modules():
            if isinstance(module, peft.DoRALinear):
                module.initialize_dora_magnitude()
    return model


def _new_adapters(adapters: dict[str, Tensor], seed: int) -> dict[str, Tensor]:
    """Whole and on the CPU, so that neither the ranks nor the device change them."""
    generator = torch.Generator().manual_seed(seed)
    state = {}
    for name, parameter in adapters.items():
        state[name] = torch.zeros(parameter.shape, dtype=torch.float32, device="cpu")
        if name.endswith("lora_a.weight"):  # As nn.Linear starts, which is what LoRA prescribes.
            bound = 1 / math.sqrt(parameter.shape[1])
            state[name].uniform_(-bound, bound, generator=generator)
        state[name] = state[name].to(parameter.dtype)
    return state


def lora_weights(run: Run, model: nn.Module) -> Weights:
    """The adapters, their PEFT config and the merged weights. Call it on all ranks."""
    section, adapter_only = run.cfg.model, run.settings.save_adapter_weights_only
    state = full_weights(run, model, adapter_only=adapter_only)[training.MODEL_KEY]
    adapter = peft.get_adapter_state_dict(state)
    config = {
        "peft_type": "LORA",
        "r": section.lora_rank,
        "lora_alpha": section.lora_alpha,
        "target_modules": peft.get_lora_module_names(
            list(section.lora_attn_modules),
            section.get("apply_lora_to_mlp", False),
            section.get("apply_lora_to_output", False),
        ),
    }
    if any(name.endswith(".magnitude") for name in adapter):
        config["use_dora"] = True
    weights = {training.ADAPTER_KEY: adapter, training.ADAPTER_CONFIG: config}
    if not adapter_only:
        # torchtune merges in place, and on the CPU these are the model's own tensors.
        for name in adapter if run.world.device.type == "cpu" else ():
            if name.endswith(".lora_a.weight"):
                base = name.removesuffix("lora_a.weight") + "weight"
                state[base] = state[base].clone()
        merged = peft.get_merged_lora_ckpt(state, section.lora_rank, section.lora_alpha)
        weights[training.MODEL_KEY] = merged
    return weights
