"""Muon's last update. Its state does not keep it, so each matrix is orthogonalised once more."""

import torch
from torch import Tensor
from torch.optim import Muon

from torchtune_gradnorm.monitor.reduce.devices import summing_device, to_device
from torchtune_gradnorm.monitor.reduce.shards import local_values
from torchtune_gradnorm.monitor.reduce.sums import SQUARES, local_sums
from torchtune_gradnorm.monitor.updates.rules import Group, Rule
from torchtune_gradnorm.monitor.updates.sums import MOMENT, update_sums

_ORTHOGONALISATION = ("ns_coefficients", "ns_steps", "eps", "adjust_lr_fn")


def muon_sums(weight: Tensor, optimizer: Muon, group: Group) -> Tensor:
    """The `update_sums` row of a weight that has just stepped.

    It holds a few temporaries of this one matrix. A sharded one costs Muon's own collectives again.
    """
    momentum = optimizer.state[weight]["momentum_buffer"]
    operands = [[local_values(weight)], [local_values(_direction(weight, momentum, group))]]
    rule = Rule(operands, [torch.ones((), device="cpu")], float(group["lr"]), group["weight_decay"])
    [sums] = update_sums([rule], device := summing_device({weight.device}))
    sums[MOMENT] = to_device(local_sums([local_values(momentum)])[0, SQUARES], device)
    return sums


def _direction(weight: Tensor, momentum: Tensor, group: Group) -> Tensor:
    """The step for a rate of 1, without weight decay.

    Newton-Schulz runs in bf16, so only torch's own operations repeat it exactly. They do that in a
    Muon with no momentum, which steps a matrix of zeros.
    """
    if group["nesterov"]:
        assert weight.grad is not None
        momentum = weight.grad.lerp(momentum, group["momentum"])
    scratch = torch.zeros_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
    scratch.grad = momentum.to(scratch.dtype)
    settings = {key: group[key] for key in _ORTHOGONALISATION}
    Muon([scratch], lr=1.0, weight_decay=0.0, momentum=0.0, nesterov=False, **settings).step()
    scratch.grad = None
    return scratch.neg_()
