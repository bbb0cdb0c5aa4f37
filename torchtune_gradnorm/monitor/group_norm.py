"""The norm of tensors that pipeline stages or expert ranks share out, for `norms.py`.

The ranks hold lists of different lengths, so they agree on an index as a monitor's do. It is kept
between calls, and made again when a rank's tensors change in shape or sharding.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchtune_gradnorm.monitor.experts import Experts
from torchtune_gradnorm.monitor.reduce.devices import CPU
from torchtune_gradnorm.monitor.reduce.index import outside_ranks
from torchtune_gradnorm.monitor.reduce.parameters import GroupRank, LocalParameter
from torchtune_gradnorm.monitor.reduce.ranks import Ranks
from torchtune_gradnorm.monitor.reduce.replicas import Sharding, shardings
from torchtune_gradnorm.monitor.reduce.shards import local_values_as
from torchtune_gradnorm.monitor.reduce.step import LocalStep, StepReducer
from torchtune_gradnorm.monitor.reduce.sums import DETAIL, NormAccumulator
from torchtune_gradnorm.monitor.reduce.ties import Evidence

_Layout = list[tuple[torch.Size, torch.dtype, Sharding, GroupRank | None]]


class _Agreed(NamedTuple):
    reducer: StepReducer
    layout: _Layout
    parameters: list[LocalParameter]
    refusal: str | None


_agreed: dict[object, _Agreed] = {}


class GroupNorm(NamedTuple):
    """The keywords of `get_total_norm` that say which rank holds what."""

    process_group: dist.ProcessGroup | None
    pipeline_group: dist.ProcessGroup | None
    experts: Experts

    def total(
        self, tensors: Sequence[Tensor | None], templates: Sequence[Tensor], order: float
    ) -> float:
        """`tensors` are the gradients of `templates`, or are those themselves."""
        held = shardings(templates)

        def local(wholes: Sequence[Tensor | None]) -> list[Tensor | None]:
            return [local_values_as(t, s.placements) for t, s in zip(wholes, held, strict=True)]

        def evidence() -> Evidence:
            if tensors is not templates:
                return Evidence(templates, shards)
            gradients = local([t.grad if t.is_leaf else None for t in templates])
            are_weights = any(isinstance(t, torch.nn.Parameter) for t in templates)
            return Evidence(templates, gradients, needs_gradients=are_weights)

        shards = local(tensors)
        reducer, _, parameters, refusal = self._agreement(templates, held)
        reducer.index.ties.forget()  # These may be other tensors than at the last call.
        is_maximum = order == math.inf
        sums = NormAccumulator(DETAIL if is_maximum else (order,)).read(shards).table()
        own = LocalStep(step=0, parameters=parameters, sums=sums, refusal=refusal)
        reduced = reducer.reduce(own if is_maximum else dataclasses.replace(own, evidence=evidence))
        assert reduced.shares is not None
        if reduced.maxima is not None and len(reduced.maxima):
            return float(reduced.maxima.max())
        return 0.0 if is_maximum else float(reduced.shares.sum()) ** (1 / order)

    def _agreement(self, templates: Sequence[Tensor], held: Sequence[Sharding]) -> _Agreed:
        declared = self.experts.tensors()
        declared |= {t.grad for t in declared if t.is_leaf and t.grad is not None}
        layout = [
            (t.shape, t.dtype, sharding, self.experts.rank_of(t) if t in declared else None)
            for t, sharding in zip(templates, held, strict=True)
        ]
        key = self.process_group or dist.group.WORLD, self.pipeline_group
        if (known := _agreed.get(key)) and known.layout == layout:
            return known
        parameters = _parameters(layout)
        ranks = Ranks.of(self.process_group, templates[0].device if templates else CPU)
        refusal = outside_ranks(ranks, self.pipeline_group, self.experts.group)
        stage = GroupRank.of(self.pipeline_group).rank
        reducer = known.reducer if known else StepReducer(ranks, stage, parameters, refusal)
        _agreed[key] = _Agreed(reducer, layout, parameters, refusal)
        return _agreed[key]


def _parameters(layout: _Layout) -> list[LocalParameter]:
    """They hold no memory. Experts are numbered apart, as the ranks may have unequally many."""
    others, experts = itertools.count(), itertools.count()
    return [
        LocalParameter(
            f"expert tensor {next(experts)}" if expert_rank else f"tensor {next(others)}",
            shape.numel(),
            torch.empty(shape, dtype=dtype, device="meta"),
            sharding,
            expert_rank=expert_rank,
        )
        for shape, dtype, sharding, expert_rank in layout
    ]
