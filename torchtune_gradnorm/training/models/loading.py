"""Building a model on this world's ranks, and getting its weights back."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.tensor.parallel import parallelize_module
from torchtune import training
from torchtune.modules import TiedLinear, TransformerSelfAttentionLayer, common_utils, peft

from torchtune_gradnorm.monitor.names import parameter_names
from torchtune_gradnorm.parsing import refusal
from torchtune_gradnorm.training.checkpoint.checkpointer import load_weights, open_checkpointer
from torchtune_gradnorm.training.models.hf_config import HF_CONFIG_KEY
from torchtune_gradnorm.training.models.unpadded import allow_unpadded
from torchtune_gradnorm.training.run import Run

Weights = dict[str, Any]


def load_model(
    run: Run,
    weights: Weights,
    *,
    key: str = "model",
    prepare: Callable[[nn.Module], object] | None = None,
) -> nn.Module:
    """The config's model `key`, compiled, checkpointed and sharded as the settings say.

    Args:
        run: The recipe's run.
        weights: What `Checkpoints.load` gives.
        key: The config's section.
        prepare: May change the bare model first, to freeze or replace parts of it.
    """
    settings, world = run.settings, run.world
    if training.ADAPTER_KEY in weights:
        fix = "the checkpoint is a LoRA run's; use a LoRA recipe, or start without it."
        raise refusal("resume_from_checkpoint", True, fix)
    common_utils._use_low_cpu_ram = settings.low_cpu_ram  # torchtune's switch for saving QLoRA.
    with (
        training.set_default_dtype(world.dtype),
        torch.device("meta" if world.mesh else world.device),
    ):
        model = run.build(key)
        if hf_config := weights.get(HF_CONFIG_KEY):
            hf_config.hold_to(model, key, run.cfg[key], run.say)
        if prepare:
            prepare(model)
    if peft.get_adapter_params(model) and not peft.get_adapter_state_dict(
        weights[training.MODEL_KEY]
    ):
        fix = "it has adapters and the checkpoint has none; use a LoRA recipe, or a plain model."
        raise refusal(key, run.cfg[key]._component_, fix)
    if settings.compile:
        training.compile_model(model, verbose=False)
    if world.tp_size > 1:
        _split_tensors(run, model)
    elif not settings.compile:  # Each layout would be compiled, and a plan may split sequences.
        allow_unpadded(model)
    trained = any(parameter.requires_grad for parameter in model.parameters())
    if trained:
        _checkpoint_activations(run, model)

    if world.mesh is None:
        model.load_state_dict(weights[training.MODEL_KEY])
    else:
        _load_sharded(run, model, weights[training.MODEL_KEY])
    if trained and settings.enable_activation_offloading:
        _offload_activations(model)
    return model


def load_frozen_model(run: Run, key: str, checkpointer_key: str) -> nn.Module:
    """A teacher or a reference: no gradients and no dropout."""
    checkpointer = open_checkpointer(run, checkpointer_key, run.cfg.get(checkpointer_key))
    weights = load_weights(checkpointer)
    run.fingerprint.add_weights(checkpointer_key, weights[training.MODEL_KEY])
    return load_model(run, weights, key=key, prepare=lambda m: m.requires_grad_(False)).eval()


def full_weights(run: Run, model: nn.Module, *, adapter_only: bool = False) -> Weights:
    """The whole weights on rank zero's CPU, for `Checkpoints.save`. Call it on all ranks."""
    world = run.world
    if world.mesh:
        state = training.gather_cpu_state_dict(
            model, world.is_rank_zero, world.device, adapter_only
        )
    elif adapter_only:  # state_dict() would dequantise a QLoRA base for nothing.
        names = parameter_names(model)
        state = {name: p.detach().cpu() for p, name in names.items() if p.requires_grad}
    else:
        state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    return {training.MODEL_KEY: state}


def _split_tensors(run: Run, model: nn.Module) -> None:
    assert run.world.mesh
    mesh, plan = run.world.mesh["tp"], run.build("tensor_parallel_plan")
    if isinstance(getattr(model, "output", None), TiedLinear):
        # No plan can reach a tied output, which is not a module. So its weight stays whole.
        plan = {
            path: style for path, style in plan.items() if path not in ("tok_embeddings", "output")
        }
    try:
        training.prepare_mha_for_tp(model, mesh)
    except ValueError as error:
        raise refusal("tensor_parallel_dim", mesh.size(), str(error)) from error
    parallelize_module(model, mesh, plan)


def _checkpoint_activations(run: Run, model: nn.Module) -> None:
    settings = run.settings
    if settings.enable_activation_checkpointing or settings.ac_mode:
        layers = [m for m in model.modules() if isinstance(m, TransformerSelfAttentionLayer)]
        every = max(settings.ac_option, 1) if settings.ac_mode == "selective" else 1
        apply_activation_checkpointing(model, check_fn=set(layers[every - 1 :: every]).__contains__)


def _load_sharded(run: Run, model: nn.Module, state: dict[str, Tensor]) -> None:
    settings, world = run.settings, run.world
    assert world.mesh
    if world.dp_size > 1 or settings.fsdp_cpu_offload:
        names = settings.custom_sharded_layers
        training.shard_model(
            model,
            [functools.partial(training.get_shard_conditions, names_to_match=names)],
            cpu_offload=settings.fsdp_cpu_offload,
            reshard_after_forward=settings.fsdp_reshard_after_forward,
            dp_mesh=world.mesh["dp"],
        )
    with training.set_default_dtype(world.dtype), world.device:
        for module in model.modules():
            if rope_init := getattr(module, "rope_init", None):  # Its buffers are in no checkpoint.
                rope_init()
    training.load_from_full_model_state_dict(
        model, state, world.device, strict=True, cpu_offload=settings.fsdp_cpu_offload
    )
    training.validate_no_params_on_meta_device(model)


def _offload_activations(model: nn.Module) -> None:
    """Around the model's forward pass alone: the loss's activations are needed again at once."""
    try:
        offloading = training.get_act_offloading_ctx_manager(model, True)
    except NotImplementedError as error:
        raise refusal("enable_activation_offloading", True, str(error)) from error

    def enter(*_: object) -> None:
        offloading.__enter__()

    def leave(*_: object) -> None:
        offloading.__exit__(None, None, None)

    model.register_forward_pre_hook(enter)
    model.register_forward_hook(leave, always_call=True)
