"""The norm of each micro-batch's gradient on each rank, read by hooks before any reduction."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from torchtune_gradnorm.core.inspector import Inspector
from torchtune_gradnorm.core.ranks import sent
from torchtune_gradnorm.core.shards import local_values
from torchtune_gradnorm.core.sums import SQUARES, Tally
from torchtune_gradnorm.errors import SettingError


class GroupProbe:
    """Collects this rank's share of `noise_scale.GroupSums`, on the steps that measure it."""

    def __init__(self, model: nn.Module, inspector: Inspector) -> None:
        self._inspector, self.paused = inspector, False
        self._hooked: set[Tensor] = set()
        self._slots: dict[nn.Module, list[tuple[nn.Module, str]]] = {}
        self._model = model
        self._handles: list[RemovableHandle] = []
        self._clear()

    def _active(self) -> bool:
        return not self.paused and self._inspector.wants_groups

    def _clear(self) -> None:
        self._squares = torch.zeros((), dtype=torch.float64, device="cpu")
        self._tally = Tally()
        self._shard_counts: list[int] = []
        self._micro_batches: list[tuple[float, float, float]] = []
        self._firings: Counter[int] = Counter()
        self._tensor_parallel = 1

    def watch(self, parameters: Sequence[Tensor]) -> None:
        """Hook `parameters`, and under FSDP2 also their unsharded twins once those exist."""
        for parameter in parameters:
            self._hook(parameter)
        watched = set(parameters)
        for module in self._model.modules():
            if isinstance(module, FSDPModule):
                if module not in self._slots:
                    # It runs after FSDP's own pre-hook, which swaps the twins in.
                    hook = torch.compiler.disable(self._hook_unsharded)
                    self._handles.append(module.register_forward_pre_hook(hook))
                self._slots[module] = [
                    (owner, name)
                    for owner in module.modules()
                    for name, parameter in owner.named_parameters(recurse=False)
                    if parameter in watched
                ]

    def _hook_unsharded(self, module: nn.Module, _inputs: Any) -> None:
        if self._active():
            for owner, name in self._slots[module]:
                self._hook(getattr(owner, name))

    def _hook(self, parameter: Tensor) -> None:
        if parameter not in self._hooked and parameter.requires_grad:
            self._hooked.add(parameter)
            hook = functools.partial(self._read, id(parameter))
            self._handles.append(parameter.register_hook(hook))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _read(self, key: int, gradient: Tensor | None) -> None:
        if gradient is None or not self._active():
            return
        shards = 1
        if isinstance(gradient, DTensor):  # Only tensor parallelism is left at this point.
            mesh = gradient.device_mesh
            self._tensor_parallel = max(self._tensor_parallel, mesh.size())
            split = [not (p.is_replicate() or p.is_partial()) for p in gradient.placements]
            shards = math.prod(size for size, cut in zip(mesh.shape, split, strict=True) if cut)
        self._firings[key] += 1
        self._shard_counts.append(shards)
        self._tally.read([local_values(gradient)])

    def add_micro_batch(self, weight: float, tokens: float, samples: float) -> None:
        if self._active():
            self._micro_batches.append((weight, tokens, samples))
            self._add_up_readings()

    def _add_up_readings(self) -> None:
        squares = self._tally.table()[:, SQUARES]
        self._squares = self._squares + squares @ sent(self._shard_counts, squares.device)
        self._tally, self._shard_counts = Tally(), []

    def take(self) -> Tensor:
        """The sums since the last call, in the order of `GroupSums`' fields."""
        batches, passes = self._micro_batches, max(self._firings.values(), default=0)
        if passes > len(batches):
            raise SettingError(
                f"log_noise_scale=True saw {passes} gradients of one parameter in "
                f"{len(batches)} micro-batches: call monitor.add_micro_batch(tokens) once for each "
                "backward pass, and checkpoint activations with use_reentrant=False."
            )
        weights, tokens, samples = zip(*batches, strict=True) if batches else ((), (), ())
        counts = [
            len(batches),
            sum(weights),
            sum(w * w for w in weights),
            sum(tokens),
            sum(samples),
        ]
        self._add_up_readings()
        sums = torch.cat([self._squares[None], sent([*counts, 1], self._squares.device)])
        # Tensor-parallel ranks all see the same group, and all hold its unsharded gradients.
        sums = sums / self._tensor_parallel
        self._clear()
        return sums
