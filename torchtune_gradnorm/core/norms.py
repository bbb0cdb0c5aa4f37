"""Stand-ins for `torch.nn.utils.get_total_norm` and `clip_grad_norm_` that are exact and global."""

import functools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torchtune_gradnorm import parsing
from torchtune_gradnorm.core.ranks import CPU, Ranks, sent
from torchtune_gradnorm.core.shards import local_values, scale_
from torchtune_gradnorm.core.sums import Tally, counted_once


@torch.no_grad()
def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The norm of all `tensors` as one vector: a plain tensor, the same on every rank.

    Every rank that holds a shard must call it, with the tensors in the same order. The host waits
    for the device once. `foreach` is there for torch's signature, and has no effect. `dtype` is
    the result's alone: the sums are always wide.
    """
    tensors = _as_list(tensors)
    return _as_result(_total_norm(tensors, tensors, norm_type, error_if_nonfinite), tensors, dtype)


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients of `parameters` down to `max_norm`, and return their norm before that.

    Gradients under the limit are only read. So are those with a norm that is not finite, which no
    factor would mend: check the result, or let `GradMonitor` skip the step.
    """
    if not (max_norm := float(max_norm)) > 0:
        raise parsing.refusal("max_norm", max_norm, "use a positive number, or inf.")
    parameters = _as_list(parameters)
    gradients = [parameter.grad for parameter in parameters]
    if all(gradient is None for gradient in gradients) and not any(map(_is_parameter, parameters)):
        raise ValueError(
            "clip_grad_norm_ got no parameters, only gradients or a used-up generator: "
            "pass model.parameters()."
        )
    norm = _total_norm(gradients, parameters, norm_type, error_if_nonfinite)
    if max_norm < norm < math.inf:
        scale_([gradient for gradient in gradients if gradient is not None], max_norm / norm)
    return _as_result(norm, parameters)


def _is_parameter(tensor: Tensor) -> bool:
    return tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)


def _as_list(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _total_norm(
    tensors: Sequence[Tensor | None],
    templates: Sequence[Tensor],
    norm_type: float,
    error_if_nonfinite: bool,
) -> float:
    """`templates` give the sizes and meshes, so a rank that lacks a tensor still takes part."""
    if not (order := float(norm_type)) > 0:
        raise parsing.refusal("norm_type", norm_type, "use a positive number, or inf.")
    if not tensors:
        return 0.0
    ranks = Ranks.holding(templates)
    shards = [None if tensor is None else local_values(tensor) for tensor in tensors]
    sums = Tally((order,)).read(shards).table()
    if order == math.inf:
        norm = float(ranks.add_up({"max": ranks.in_own_row(sums[:, 1].max())})["max"].max())
    else:
        totals = ranks.add_up({"sums": sums})["sums"]
        if ranks.size > 1:
            sizes = [template.numel() for template in templates]
            totals = counted_once(totals, torch.tensor(sizes, device="cpu"))
        norm = float(totals[:, 1].sum()) ** (1 / order)
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(f"The total norm of order {order} is non-finite: {norm}.")
    return norm


def _as_result(norm: float, tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or functools.reduce(
        torch.promote_types, {t.dtype for t in tensors}, torch.float32
    )
    return sent(norm, tensors[0].device if tensors else CPU, dtype.to_real())
