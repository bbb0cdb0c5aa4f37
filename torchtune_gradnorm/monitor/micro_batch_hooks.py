"""The norm of each micro-batch's gradient on each rank, read by hooks before any reduction."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torchtune_gradnorm.monitor.gradient_hooks import GradientHooks
from torchtune_gradnorm.monitor.reduce.devices import numbers_to_device
from torchtune_gradnorm.monitor.reduce.shards import local_values
from torchtune_gradnorm.monitor.reduce.sums import SQUARES, NormAccumulator
from torchtune_gradnorm.monitor.schedule import Schedule


class MicroBatchNormHooks:
    """Collects this rank's share of `noise_scale.GroupSums`, on the steps that measure it."""

    def __init__(self, model: nn.Module, schedule: Schedule) -> None:
        self._schedule = schedule
        self._hooks = GradientHooks(model, self._read, self._active)
        self.clear()

    def _active(self) -> bool:
        return not self._schedule.is_paused and self._schedule.wants_noise_scale

    def clear(self) -> None:
        self._squares = torch.zeros((), dtype=torch.float64, device="cpu")
        self._norms = NormAccumulator()
        self._shard_counts: list[int] = []
        self._micro_batches: list[tuple[float, float, float]] = []
        self._firings: Counter[int] = Counter()
        self._tensor_parallel = 1

    def watch(self, parameters: Sequence[Tensor]) -> None:
        self._hooks.watch(parameters)

    def close(self) -> None:
        self._hooks.close()

    def _read(self, key: int, gradient: Tensor) -> None:
        shards = 1
        if isinstance(gradient, DTensor):  # Only tensor parallelism is left at this point.
            mesh = gradient.device_mesh
            self._tensor_parallel = max(self._tensor_parallel, mesh.size())
            split = [not (p.is_replicate() or p.is_partial()) for p in gradient.placements]
            shards = math.prod(size for size, cut in zip(mesh.shape, split, strict=True) if cut)
        self._firings[key] += 1
        self._shard_counts.append(shards)
        self._norms.read([local_values(gradient)])

    def add_micro_batch(self, weight: float, tokens: float, samples: float) -> None:
        if self._active():
            self._micro_batches.append((weight, tokens, samples))
            self._add_up_readings()

    def _add_up_readings(self) -> None:
        squares = self._norms.table()[:, SQUARES]
        self._squares = self._squares + squares @ numbers_to_device(
            self._shard_counts, squares.device
        )
        self._norms, self._shard_counts = NormAccumulator(), []

    def refusals(self) -> list[str]:
        """Why the readings since the last `take` give no true noise scale, if they do not."""
        passes, batches = max(self._firings.values(), default=0), len(self._micro_batches)
        if passes <= batches:
            return []
        return [
            f"log_noise_scale=True saw {passes} gradients of one parameter in {batches} "
            "micro-batches: call monitor.add_micro_batch(tokens) once for each backward pass, and "
            "checkpoint activations with use_reentrant=False."
        ]

    def take(self) -> Tensor:
        """The sums since the last call, in the order of `GroupSums`' fields."""
        batches = self._micro_batches
        weights, tokens, samples = zip(*batches, strict=True) if batches else ((), (), ())
        counts = [
            len(batches),
            sum(weights),
            sum(w * w for w in weights),
            sum(tokens),
            sum(samples),
        ]
        self._add_up_readings()
        sums = torch.cat(
            [self._squares[None], numbers_to_device([*counts, 1], self._squares.device)]
        )
        # Tensor-parallel ranks all see the same group, and all hold its unsharded gradients.
        sums = sums / self._tensor_parallel
        self.clear()
        return sums
