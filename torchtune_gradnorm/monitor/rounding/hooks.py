"""Making an existing optimizer round stochastically. Its class and its state keep their form."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from torchtune_gradnorm.monitor.rounding.step import step_group
from torchtune_gradnorm.parsing import refusal

_ROUNDING: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def rounds_stochastically(optimizer: Optimizer) -> bool:
    return optimizer in _ROUNDING


def could_round(optimizer: Optimizer) -> bool:
    """Whether `update_rounding=stochastic` would change this optimizer's step."""
    is_new = type(optimizer) in (Adam, AdamW) and optimizer not in _ROUNDING
    return is_new and bool(_bf16(_parameters(optimizer)))


def round_stochastically(optimizers: Sequence[Optimizer]) -> bool:
    """From now on, for their bf16 parameters. Returns whether there are any.

    Raises:
        SettingError: If an optimizer has such parameters, and cannot do it.
    """
    chosen = [optimizer for optimizer in optimizers if _bf16(_parameters(optimizer))]
    takeovers = [_takeover_for(optimizer) for optimizer in chosen]
    for optimizer, takeover in zip(chosen, takeovers, strict=True):
        if optimizer not in _ROUNDING:
            _ROUNDING.add(optimizer)
            optimizer.register_step_pre_hook(takeover.before_step)
            optimizer.register_step_post_hook(takeover.after_step)
            if isinstance(takeover, _TorchaoRounding):
                vars(optimizer)["bf16_stochastic_round"] = True
    return bool(chosen)


class _OwnStep:
    """Steps the bf16 parameters, and hides their gradients while torch steps the others."""

    def __init__(self) -> None:
        self._hidden: dict[Tensor, Tensor | None] = {}

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        args, kwargs = _with_closure_run(args, kwargs)
        if getattr(optimizer, "found_inf", False):  # A loss scaler's way to skip a fused step.
            return args, kwargs
        for group in optimizer.param_groups:
            weights = [weight for weight in _bf16(group["params"]) if weight.grad is not None]
            for device in dict.fromkeys(weight.device for weight in weights):
                step_group(optimizer, group, [w for w in weights if w.device == device])
            for weight in weights:
                self._hidden[weight], weight.grad = weight.grad, None
        return args, kwargs

    def after_step(self, *_: Any) -> None:
        while self._hidden:
            weight, gradient = self._hidden.popitem()
            weight.grad = gradient


class _TorchaoRounding:
    """torchao draws from the global generator. Seeded by the step, replicas draw alike."""

    def __init__(self) -> None:
        self._during_step = contextlib.ExitStack()

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        args, kwargs = _with_closure_run(args, kwargs)
        device = _parameters(optimizer)[0].device
        devices = [] if device.type == "cpu" else [device]
        self._during_step.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        torch.manual_seed(max((int(s["step"]) for s in optimizer.state.values() if s), default=0))
        return args, kwargs

    def after_step(self, *_: Any) -> None:
        self._during_step.close()


def _takeover_for(optimizer: Optimizer) -> _OwnStep | _TorchaoRounding:
    weights = _parameters(optimizer)
    if type(optimizer) in (Adam, AdamW):
        if not any(g["amsgrad"] or g["differentiable"] for g in optimizer.param_groups):
            return _OwnStep()
        fix = "it does not work with amsgrad or differentiable; turn that off."
    elif not hasattr(optimizer, "bf16_stochastic_round"):
        fix = (
            f"{type(optimizer).__name__} cannot do it; use torch's Adam or AdamW, or torchao's "
            "AdamW8bit for less memory."
        )
    elif _has_replicas_among_shards(weights):
        fix = "torchao would round a weight's replicas differently here; use torch's AdamW."
    else:
        return _TorchaoRounding()
    raise refusal("update_rounding", "stochastic", fix)


def _has_replicas_among_shards(weights: Sequence[Any]) -> bool:
    layouts = [getattr(weight, "placements", ()) for weight in weights]
    meshes = {getattr(weight, "device_mesh", None) for weight in weights}
    return len(meshes) > 1 or any(p.is_replicate() for layout in layouts for p in layout)


def _with_closure_run(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A closure, as Lightning gives one, makes the gradients. So it must run first."""
    if (closure := args[1] if len(args) > 1 else kwargs.get("closure")) is None:
        return args, kwargs
    with torch.enable_grad():
        loss = closure()
    return args[:1], {"closure": lambda: loss}


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _bf16(weights: Sequence[Tensor]) -> list[Tensor]:
    return [weight for weight in weights if weight.dtype == torch.bfloat16]
