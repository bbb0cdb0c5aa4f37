"""What we know of torch's optimizers: how their state gives back the update of the last step."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Muon, Optimizer

from torchtune_gradnorm.monitor.reduce.shards import local_values

Group = Mapping[str, Any]


class Rule(NamedTuple):
    """How to get a parameter group's last update back, from the weights w after it.

    The optimizer took w = w0 (1 - lr decay) - u, where at step t

        u = lr exp_avg / (1 - beta1^t) / (sqrt(exp_avg_sq / (1 - beta2^t)) + eps)

    or u = lr times SGD's momentum buffer or gradient, or Muon's orthogonalised direction. So the
    whole update is

        w0 - w = u + (w + u) lr decay / (1 - lr decay)

    and it was lost to rounding if adding it back leaves w as it is.
    """

    operands: list[list[Tensor]]  # Local shards: the weights, exp_avg, and any exp_avg_sq.
    steps: list[Tensor]
    lr: float
    decay: float = 0.0
    betas: tuple[float, float] = (0.0, 0.0)
    eps: float = 0.0


def has_rule(optimizer: Optimizer, group: Group, *, has_gradients: bool) -> bool:
    if any(map(Tensor.is_complex, group["params"])):
        return False
    if type(optimizer) is Muon:
        if group["nesterov"]:
            return has_gradients
        # There Muon rescales a bf16 buffer in place, so the step's own input is gone.
        return all(p.dtype != torch.bfloat16 for p in group["params"])
    if type(optimizer) is not SGD:
        return type(optimizer) in (Adam, AdamW)  # A subclass may step in its own way.
    if group["nesterov"] or any(p.grad is not None and p.grad.is_sparse for p in group["params"]):
        return False
    return bool(group["momentum"]) or has_gradients  # Without momentum it needs the gradient.


def moment_key(optimizer: Optimizer, group: Group) -> str | None:
    """Where the state keeps the first moment in full precision, if it does."""
    if type(optimizer) is SGD:
        return "momentum_buffer" if group["momentum"] else None
    if type(optimizer) is Muon:
        return "momentum_buffer"
    adam_like = (Adam, AdamW, torch.optim.NAdam, torch.optim.RAdam, torch.optim.Adamax)
    return "exp_avg" if type(optimizer) in adam_like else None


def rule_for(parameters: Sequence[Any], optimizer: Optimizer, group: Group) -> Rule:
    """`parameters` are those of `group` that have just stepped."""
    weights, lr = [local_values(parameter) for parameter in parameters], float(group["lr"])

    def stored(key: str) -> list[Tensor]:
        return [local_values(state[key]) for state in states]

    states = [optimizer.state.get(parameter, {}) for parameter in parameters]
    if type(optimizer) is not SGD:
        return Rule(
            [
                weights,
                stored("exp_avg"),
                stored("max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"),
            ],
            [state["step"] for state in states],
            lr,
            decay=group["weight_decay"] if group["decoupled_weight_decay"] else 0.0,
            betas=(float(group["betas"][0]), float(group["betas"][1])),
            eps=group["eps"],
        )
    steps = [torch.ones((), device="cpu")] * len(weights)
    if group["momentum"]:  # The buffer already holds the weight decay.
        return Rule([weights, stored("momentum_buffer")], steps, lr)
    gradients, sign = [local_values(p.grad) for p in parameters], -1 if group["maximize"] else 1
    return Rule([weights, gradients], steps, sign * lr, sign * group["weight_decay"])
