"""Whether a non-finite step recurs on a replay, and where it began: an incident's `origin`."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtune_gradnorm.monitor.gradient_hooks import GradientHooks
from torchtune_gradnorm.monitor.guards import LARGEST_USABLE_NORM
from torchtune_gradnorm.monitor.names import parameter_names
from torchtune_gradnorm.monitor.reduce.ranks import Ranks
from torchtune_gradnorm.monitor.reduce.shards import local_shard
from torchtune_gradnorm.monitor.reduce.sums import SQUARES, local_sums
from torchtune_gradnorm.monitor.snapshots import RandomState, buffers_kept
from torchtune_gradnorm.monitor.tracing import Finding, Tracer
from torchtune_gradnorm.records.incident import Incident

FREE_REPLAYS = 20
STEPS_PER_FURTHER_REPLAY = 100


class ReplayBudget:
    """A replay costs one to three steps, so a run may make only so many."""

    def __init__(self) -> None:
        self._spent = 0

    def take(self, step: int) -> bool:
        is_allowed = self._spent < FREE_REPLAYS + step // STEPS_PER_FURTHER_REPLAY
        self._spent += is_allowed
        return is_allowed

    def state_dict(self) -> dict[str, int]:
        return {"replays": self._spent}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._spent = state.get("replays", 0)


class _Evidence(NamedTuple):
    """One rank's. The first two are from the step itself, and the others from its replay."""

    bad_loss: bool
    bad_gradient: bool
    squares: float | None = None
    finding: Finding | None = None


class OriginFinder:
    """Notes each step's micro-batches and a little evidence, and reads it at an incident alone.

    In each step call `add_micro_batch` before each forward pass, `add_loss` before each backward
    pass, and `clear` at the end. None of them makes a collective or waits for the device.

    Args:
        model: As it is called, with its wrappers.
        ranks: All that train it.
        device: Where it draws its random numbers.
        cannot_replay: Why a step cannot be run again, if it cannot.
    """

    def __init__(
        self, model: nn.Module, ranks: Ranks, device: torch.device, cannot_replay: str | None = None
    ) -> None:
        self._model, self._ranks, self._device = model, ranks, device
        self._cannot_replay = cannot_replay
        self.budget = ReplayBudget()
        self._tracer: Tracer | None = None
        self.clear()
        self._hooks = GradientHooks(model, self._add_gradient, lambda: bool(self._losses))
        if ranks.size > 1:
            self._hooks.watch(_small_parameter_near_input(model))

    def clear(self) -> None:
        self._passes: list[tuple[RandomState, Callable[[], object]]] = []
        self._losses: list[Tensor] = []
        self._gradient_sums: list[Tensor] = []

    def close(self) -> None:
        self.clear()
        self._hooks.close()

    def add_micro_batch(self, run_again: Callable[[], object]) -> None:
        """`run_again` repeats its forward and backward pass, with the call of `add_loss`."""
        if not self._cannot_replay:
            self._passes.append((RandomState(self._device), run_again))

    def add_loss(self, loss: Tensor) -> None:
        if self._tracer:
            self._tracer.check_loss(loss)
        else:
            self._losses.append(loss.detach())

    def explain(self, incident: Incident) -> Incident:
        """On all ranks: a non-finite `incident` with its `origin`. A replay drops the gradients."""
        if incident.kind != "nonfinite":
            return incident
        own = _Evidence(_any_nonfinite(self._losses), _any_nonfinite(self._gradient_sums))
        not_replayed = self._cannot_replay or (
            None if self.budget.take(incident.step) else "budget"
        )
        if not not_replayed:
            squares, finding = self._replay()
            own = own._replace(squares=squares, finding=finding)
        origin = _origin(self._ranks.all_gather_object(own)) | {"not_replayed": not_replayed}
        return dataclasses.replace(incident, origin=origin)

    def _add_gradient(self, _key: int, gradient: Tensor) -> None:
        self._gradient_sums.append(local_shard(gradient).detach().sum(dtype=torch.float32))

    def _replay(self) -> tuple[float, Finding | None]:
        """Every rank runs every pass to its end, whatever it finds, so their collectives match."""
        model, after_step = self._model, RandomState(self._device)
        model.zero_grad(set_to_none=True)  # The step is not applied, and a copy might not fit.
        try:
            with buffers_kept(model), Tracer(model) as self._tracer:
                for random_state, run_again in self._passes:
                    random_state.restore()
                    run_again()
            gradients = [local_shard(p.grad) for p in model.parameters() if p.grad is not None]
            return float(local_sums(gradients, detail=False)[:, SQUARES].sum()), self._tracer.first
        finally:
            self._tracer = None
            model.zero_grad(set_to_none=True)
            after_step.restore()


def _origin(evidence: Sequence[_Evidence]) -> dict[str, Any]:
    squares = [own.squares for own in evidence if own.squares is not None]
    recurs = not math.sqrt(sum(squares)) < LARGEST_USABLE_NORM if squares else None
    findings = {rank: own.finding for rank, own in enumerate(evidence) if recurs and own.finding}
    if findings:
        ranks = list(findings)
        _, direction, module = min(findings.values(), key=lambda found: found.checks_before)
        place = {"module": module, "direction": direction}
    else:
        seen = [own.bad_loss or own.bad_gradient or len(evidence) == 1 for own in evidence]
        ranks = [rank for rank, is_seen in enumerate(seen) if is_seen]
        # A finite loss does not clear the forward pass: a NaN may lie where there is no target.
        is_forward = any(own.bad_loss for own in evidence)
        place = {"module": None, "direction": "forward" if is_forward else None}
    rank = ranks[0] if len(ranks) == 1 else None
    return {"recurs": recurs, "rank": rank, "ranks": ranks, "world_size": len(evidence)} | place


def _any_nonfinite(tensors: Sequence[Tensor]) -> bool:
    return not all(local_shard(tensor).isfinite().all() for tensor in tensors)


def _small_parameter_near_input(model: nn.Module) -> list[Tensor]:
    """The first block's smallest trained one. A NaN anywhere after it reaches its gradient."""
    blocks: dict[str | None, list[Tensor]] = {}
    for parameter, name in parameter_names(model).items():
        if parameter.requires_grad:
            block = re.match(r"(.*?\.)??\d+\.", name)
            blocks.setdefault(block and block.group(), []).append(parameter)
    first = next((blocks[block] for block in blocks if block), blocks.get(None, []))
    return sorted(first, key=lambda p: getattr(p, "ds_numel", p.numel()))[:1]
