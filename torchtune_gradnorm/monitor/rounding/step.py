"""One stochastically rounded Adam step on a parameter group, in torch's own state."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchtune_gradnorm.monitor.reduce.devices import CPU, numbers_to_device, to_device
from torchtune_gradnorm.monitor.reduce.kernels import as_columns, kernel_for, readable_sizes
from torchtune_gradnorm.monitor.reduce.shards import blocks, local_shard, local_values_as
from torchtune_gradnorm.monitor.rounding.formula import adam_step, random_bits


@torch.no_grad()
def step_group(optimizer: Optimizer, group: Mapping[str, Any], weights: Sequence[Any]) -> None:
    """`weights` are bf16 parameters of `group` with gradients, on one device. No host sync."""
    states = [_state(optimizer, group, weight) for weight in weights]
    torch._foreach_add_([state["step"] for state in states], 1)
    steps = torch.stack([state["step"] for state in states])
    factors = factors_of(group, steps, getattr(optimizer, "grad_scale", None))
    columns: list[list[Any]] = [
        [local_shard(weight).detach() for weight in weights],
        [local_values_as(weight.grad, getattr(weight, "placements", None)) for weight in weights],
        *([local_shard(state[key]) for state in states] for key in ("exp_avg", "exp_avg_sq")),
    ]
    device = columns[0][0].device
    factors, steps = to_device(factors, device), to_device(steps.long(), device)
    sizes = readable_sizes(columns, device)
    if sizes and (kernel := kernel_for(__package__, device)):
        kernel.step(as_columns(sizes, *columns), steps, factors)
        torch.autograd.graph.increment_version(weights)
        return
    for own_factors, step, *operands in zip(factors, steps, *columns, strict=True):
        if device.type == "cuda":
            _compiled()(own_factors, step, 0, *operands)
            continue
        offset = 0
        for block in zip(*map(blocks, operands), strict=True):  # To keep the temporaries small.
            _step_tensors(own_factors, step, offset, *block)
            offset += block[0].numel()


def factors_of(group: Mapping[str, Any], steps: Tensor, grad_scale: Tensor | None) -> Tensor:
    """A row for each of `steps`, which a fused optimizer keeps on the device."""
    lr, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
    decay = group["weight_decay"]
    l2, decay = (0.0, lr * decay) if group["decoupled_weight_decay"] else (decay, 0.0)
    shared = [-1.0 if group["maximize"] else 1.0, l2, decay, 1 - beta1, 1 - beta2, group["eps"]]
    factors = numbers_to_device(shared, steps.device, torch.float32).repeat(len(steps), 1)
    if grad_scale is not None:  # How fused Adam is told to clip.
        factors[:, 0] /= to_device(grad_scale, steps.device)
    rate, correction = lr / (1 - beta1**steps), (1 - beta2**steps).rsqrt()
    return torch.column_stack([factors, rate, correction]).float()


def _state(optimizer: Optimizer, group: Mapping[str, Any], weight: Tensor) -> dict[str, Tensor]:
    if not (state := optimizer.state[weight]):
        device = weight.device if group["fused"] or group["capturable"] else CPU
        state["step"] = torch.zeros((), dtype=torch.float32, device=device)
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
    return state


def _step_tensors(factors: Tensor, step: Tensor, offset: int, *operands: Tensor) -> None:
    weight, gradient, exp_avg, exp_avg_sq = (operand.float() for operand in operands)
    new = adam_step(weight, gradient, exp_avg, exp_avg_sq, factors.unbind(), torch.sqrt)
    positions = torch.arange(weight.numel(), device=weight.device).view(weight.shape) + offset
    noises = random_bits(positions, step, weight.view(torch.int32).long())
    for target, value, noise in zip((operands[0], *operands[2:]), new, noises, strict=True):
        bits = (value.view(torch.int32) + noise.int()) & -0x10000
        target.copy_(torch.where(value.isnan(), value, bits.view(torch.float32)))


@functools.cache
def _compiled() -> Callable[..., None]:
    """One kernel for a tensor, with no temporaries."""
    return torch.compile(_step_tensors, dynamic=True)
