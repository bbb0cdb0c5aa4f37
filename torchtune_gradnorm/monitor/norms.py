"""Exact, global replacements for torch's `get_total_norm` and `clip_grad_norm_`."""

import functools
import math
import warnings
from collections.abc import Generator, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from torchtune_gradnorm import parsing
from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor.experts import ExpertParts, Experts
from torchtune_gradnorm.monitor.group_norm import GroupNorm
from torchtune_gradnorm.monitor.reduce.devices import CPU, numbers_to_device
from torchtune_gradnorm.monitor.reduce.ranks import Ranks, checksum
from torchtune_gradnorm.monitor.reduce.replicas import Replicas, Sharding, shardings, tolerance
from torchtune_gradnorm.monitor.reduce.shards import local_values_as, scale_
from torchtune_gradnorm.monitor.reduce.sums import NormAccumulator

# The all-reduce has a row for each way of sharding, padded to a multiple of this. So its size does
# not depend on which tensors a rank happens to have.
_ROWS = 16


@torch.no_grad()
def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    dtype: torch.dtype | None = None,
    *,
    pipeline_group: dist.ProcessGroup | None = None,
    expert_group: dist.ProcessGroup | None = None,
    experts: ExpertParts | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> Tensor:
    """The norm of all `tensors` as one vector. One host sync, and for DTensors one all-reduce.

    With any of the groups, all ranks of `process_group` must call it. It is one all-reduce then
    too, and a second with its host sync if tensors on two stages have equal norms.

    Args:
        tensors: Plain tensors, which count as whole, or DTensors. Every rank that holds a shard
            must call this.
        norm_type: The norm's order: a positive number, or inf.
        error_if_nonfinite: Raise `RuntimeError` if the norm is NaN or infinite.
        foreach: Has no effect. It is there for torch's signature.
        dtype: The result's. The sums are wide in any case.
        pipeline_group: The ranks that hold the model's pipeline stages. Each passes its own
            tensors, and those that are equal on two stages count once, as a tied weight's.
        expert_group: The ranks over which `experts` differ.
        experts: Modules or tensors that are other experts on each rank of `expert_group`.
        process_group: All ranks that train this model. By default the default group.

    Returns:
        A plain scalar tensor, fp32 or wider by default, and the same on every rank.

    Raises:
        SettingError: If tensors that are not sharded differ between the ranks of the DTensors.
    """
    tensors = _as_list(tensors)
    groups = GroupNorm(process_group, pipeline_group, Experts(experts, expert_group))
    norm = _total_norm(tensors, tensors, norm_type, error_if_nonfinite, groups)
    return _as_result(norm, tensors, dtype)


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    pipeline_group: dist.ProcessGroup | None = None,
    expert_group: dist.ProcessGroup | None = None,
    experts: ExpertParts | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Scale the gradients of `parameters` down to a norm of `max_norm`.

    Gradients under the limit are only read. So are those whose norm is not finite: check the
    result, or let `GradMonitor` skip the step. A missing gradient counts as zero. The host syncs,
    collectives, errors and other arguments are those of `get_total_norm`.

    Args:
        parameters: The parameters, not their gradients.
        max_norm: A positive number, or inf.

    Returns:
        The norm before clipping.
    """
    if not (max_norm := float(max_norm)) > 0:
        raise parsing.refusal("max_norm", max_norm, "use a positive number, or inf.")
    is_generator, parameters = isinstance(parameters, Generator), _as_list(parameters)
    if is_generator and not parameters:  # In torch's words, which callers filter on.
        warnings.warn(
            "`parameters` is an empty generator, no gradient clipping will occur.", stacklevel=3
        )
    gradients = [parameter.grad for parameter in parameters]
    if parameters and all(g is None for g in gradients) and not any(map(_is_parameter, parameters)):
        raise ValueError(
            "clip_grad_norm_ got gradients in place of parameters: pass model.parameters()."
        )
    groups = GroupNorm(process_group, pipeline_group, Experts(experts, expert_group))
    norm = _total_norm(gradients, parameters, norm_type, error_if_nonfinite, groups)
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
    groups: GroupNorm,
) -> float:
    """`templates` say how `tensors` are sharded, so a rank that lacks one still takes part."""
    if not (order := float(norm_type)) > 0:
        raise parsing.refusal("norm_type", norm_type, "use a positive number, or inf.")
    if groups.process_group or groups.pipeline_group or groups.experts.group:
        norm = groups.total(tensors, templates, order)
    else:
        norm = _norm_over_meshes(tensors, templates, order) if tensors else 0.0
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(  # It starts in torch's words, which callers match.
            f"The total norm of order {order} for gradients from `parameters` is non-finite, so it "
            "cannot be clipped. To disable this error, set `error_if_nonfinite=False`."
        )
    return norm


def _norm_over_meshes(
    tensors: Sequence[Tensor | None], templates: Sequence[Tensor], order: float
) -> float:
    held = shardings(templates)
    kinds = list({id(sharding): sharding for sharding in held}.values())
    ranks = Ranks.spanning([kind.mesh for kind in kinds if kind.mesh], templates[0].device)
    if any(kind.mesh for kind in kinds):
        tensors = [local_values_as(t, s.placements) for t, s in zip(tensors, held, strict=True)]
    sums = NormAccumulator((order,)).read(tensors).table()[:, 0]
    if order == math.inf:
        return float(ranks.all_reduce_sum({}, maxima=sums.max())["maxima"])
    if ranks.size == 1:
        return float(sums.sum()) ** (1 / order)
    allowed = tolerance({t.dtype for t in templates})
    return _global_sum(sums, held, kinds, ranks, allowed) ** (1 / order)


def _global_sum(
    sums: Tensor, held: Sequence[Sharding], kinds: Sequence[Sharding], ranks: Ranks, allowed: float
) -> float:
    """The sum of all ranks' `sums`, with replicas counted once. `kinds` are the distinct `held`."""
    kinds = sorted(kinds, key=_row_order)
    # A row has the counts, then the sum and the sum times the tag.
    numbers = [[*kind.counts, 1, kind.tag] for kind in kinds] + [[0] * 5] * (-len(kinds) % _ROWS)
    table = numbers_to_device(numbers, sums.device)
    if len(kinds) > 1:
        row_of = {id(kind): row for row, kind in enumerate(kinds)}
        rows = numbers_to_device([row_of[id(s)] for s in held], sums.device, torch.long)
        table[:, 3:] *= sums.new_zeros(len(table)).index_add_(0, rows, sums).unsqueeze(1)
    else:
        table[:, 3:] *= sums.sum()

    rows_meant = numbers_to_device(checksum(list(map(_row_order, kinds))), CPU)
    totals, checksums = ranks.all_reduce_sum({"table": table, "rows": rows_meant}).values()
    if not ranks.sent_same(checksums.tolist()):
        raise SettingError(
            "The ranks passed tensors that are sharded in different ways: pass the same "
            "parameters on every rank, those without a gradient too."
        )
    replicas = Replicas(totals[:, :3], [allowed])
    if replicas.differing(totals[:, 3], totals[:, 4]):
        raise SettingError(
            "Tensors that are not sharded differ between the ranks, so they are not replicas: "
            "average their gradients first. Hold experts as DTensors or pass expert_group and "
            "experts, and for pipeline stages pass pipeline_group."
        )
    return float((totals[:, 3] / replicas.copies).sum())


def _row_order(kind: Sharding) -> str:
    """The same text on every rank, whichever slice of a larger mesh it has."""
    return str(kind.mesh and (kind.mesh.mesh_dim_names, kind.mesh.shape, kind.placements))


def _as_result(norm: float, tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or functools.reduce(
        torch.promote_types, {t.dtype for t in tensors}, torch.float32
    )
    return numbers_to_device(norm, tensors[0].device if tensors else CPU, dtype.to_real())
