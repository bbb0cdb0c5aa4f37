"""The norm of each micro-batch's gradient on each rank, read by hooks before any reduction.

A group is one micro-batch on one data-parallel replica. Its squared norm is the sum over that
replica's pipeline stages and tensor-parallel shards, and it is counted once however many they are.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torchtune_gradnorm.monitor.gradient_hooks import GradientHooks
from torchtune_gradnorm.monitor.gradient_scale import GradientScale
from torchtune_gradnorm.monitor.noise_scale import GroupSums
from torchtune_gradnorm.monitor.reduce.devices import numbers_to_device
from torchtune_gradnorm.monitor.reduce.parameters import GroupRank, LocalParameter
from torchtune_gradnorm.monitor.reduce.replicas import Replicas, Sharding, shardings
from torchtune_gradnorm.monitor.reduce.shards import local_values
from torchtune_gradnorm.monitor.reduce.sums import SQUARES, NormAccumulator
from torchtune_gradnorm.monitor.schedule import Schedule
from torchtune_gradnorm.monitor.source import GradientSource
from torchtune_gradnorm.monitor.tied_gradients import TiedGradients
from torchtune_gradnorm.parsing import refusal

_EXPERTS_FIX = (
    "under expert parallelism an expert's gradient mixes the batches of several ranks; turn it off"
    " or set ep_size=1."
)


def unfit_for_noise_scale(parameters: Sequence[LocalParameter]) -> str | None:
    """The refusal, as far as it can be known before a backward pass."""
    fixes = {
        _EXPERTS_FIX: any(p.expert_rank or not p.sharding.shards for p in parameters),
        "Megatron's sequence_parallel leaves each rank a part of a gradient; turn one off.": any(
            getattr(p.tensor, "sequence_parallel", False) for p in parameters
        ),
    }
    return next((str(refusal("log_noise_scale", True, fix)) for fix in fixes if fixes[fix]), None)


class MicroBatchNormHooks:
    """Collects this rank's share of `GroupSums`, on the steps that measure it.

    Args:
        world_size: The number of ranks that train the model.
        has_schedule: Whether a pipeline schedule may divide the gradients after backward.
    """

    def __init__(
        self,
        model: nn.Module,
        schedule: Schedule,
        source: GradientSource,
        world_size: int,
        pipeline: GroupRank,
        *,
        has_schedule: bool,
    ) -> None:
        self._schedule, self._source, self._pipeline = schedule, source, pipeline
        self._stage_size = world_size // pipeline.size
        self._hooks = GradientHooks(model, self._read, self._active)
        self._tied = TiedGradients(source.ties)
        self._scale = GradientScale() if has_schedule else None
        self._splits: dict[int, int] = {}  # For the plain tensors that are tensor-parallel shards.
        self._unfit: str | None = None
        self.clear()

    def _active(self) -> bool:
        return not self._schedule.is_paused and self._schedule.wants_noise_scale

    def clear(self) -> None:
        self._squares = torch.zeros((), dtype=torch.float64, device="cpu")
        self._norms = NormAccumulator()
        self._shard_counts: list[int] = []
        self._micro_batches: list[tuple[float, float, float]] = []
        self._firings: Counter[int] = Counter()
        self._tensor_parallel = max(self._splits.values(), default=1)
        self._tied.clear()
        if self._scale:
            self._scale.clear()

    def follow_parameters(self) -> None:
        parameters = self._source.parameters
        self._hooks.watch([p.tensor for p in parameters] + [t.tensor for t in self._source.ties])
        self._splits = {id(p.tensor): p.tensor_shards for p in parameters if p.tensor_shards > 1}
        self._unfit = unfit_for_noise_scale(parameters)
        if self._scale:
            self._scale.watch(parameters)
        self.clear()

    def close(self) -> None:
        self._hooks.close()

    def _read(self, key: int, gradient: Tensor) -> None:
        self._firings[key] += 1
        if key in self._tied.ties:
            return self._tied.keep(key, self._firings[key] - 1, gradient)
        sharding = Sharding(self._splits.get(key, 1), 0)
        if isinstance(gradient, DTensor):  # FSDP's part of the mesh is gone at this point.
            [sharding] = shardings([gradient])
            self._tensor_parallel = max(self._tensor_parallel, gradient.device_mesh.size())
            by_expert = any(getattr(p, "dim", None) == 0 for p in gradient.placements)
            if gradient.ndim == 3 and by_expert and sharding.shards > 1:
                self._unfit = str(refusal("log_noise_scale", True, _EXPERTS_FIX))
            gradient = local_values(gradient)
        if self._scale:
            self._scale.read(key, gradient, sharding)
        return self._add_reading(gradient, sharding.shards)

    def _add_reading(self, shard: Tensor, shards: int) -> None:
        self._shard_counts.append(shards)
        self._norms.read([shard])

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

    def take(self) -> tuple[Tensor, str | None]:
        """The sums since the last call for `group_sums`, and why they are unfit, if they are."""
        batches = self._micro_batches or self._source.micro_batches()
        passes, unfit = max(self._firings.values(), default=0), self._unfit
        # A stage that does not know the targets leaves the counting to the others.
        is_counting = bool(batches) or self._pipeline.size == 1
        if is_counting and passes > len(batches):
            unfit = unfit or str(_too_many_passes(passes, len(batches)))

        weights, tokens, samples = zip(*batches, strict=True) if batches else ((), (), ())
        counts = [len(batches), sum(weights), sum(w * w for w in weights)]
        counts += [sum(tokens), sum(samples)]
        # The counting stages are replicas of each other in their counts.
        stage = Sharding(self._stage_size * is_counting, self._pipeline.rank)
        numbers = [*counts, sum(counts) * stage.tag, *stage.counts, passes]
        # A stage may have no split weight, and so not know that its ranks share their batches.
        numbers += [(self._tensor_parallel > 1) * self._tensor_parallel**n for n in range(3)]

        for key, gradients in self._tied.summed():
            self._add_reading(gradients, self._splits.get(key, 1))
        self._add_up_readings()
        device, source = self._squares.device, self._source
        parts = [self._squares[None], numbers_to_device(numbers, device)]
        if self._scale:
            parts.append(self._scale.take(source.parameters, source.gradients(), device))
        self.clear()
        return torch.cat(parts), unfit

    def group_sums(self, totals: Tensor, loss_scale: float) -> GroupSums | None:
        """From the all-reduced `take`. None if this step's scale cannot be told."""
        squares, counts, tagged, stages, passes, splits, probes = totals.tensor_split(
            [1, 6, 7, 10, 11, 14]
        )
        split_ranks, split_sum, split_squares = splits.tolist()
        if split_ranks * split_squares != split_sum**2:
            fix = "the stages have different degrees of tensor parallelism; turn it off."
            raise refusal("log_noise_scale", True, fix)
        tensor_parallel = split_sum / split_ranks if split_ranks else 1
        replicas = self._stage_size / tensor_parallel

        if self._pipeline.size > 1:
            counting = Replicas(stages[None], [1e-6])
            is_whole = abs(float(stages[0]) - round(float(stages[0]))) < 1e-6
            if not is_whole or counting.differing(counts.sum()[None], tagged):
                fix = (
                    "the stages were given different micro-batches; call add_micro_batch alike on "
                    "all ranks, or on those of the last stage alone."
                )
                raise refusal("log_noise_scale", True, fix)
            counts = counts / counting.copies
        groups, *others = (counts / tensor_parallel).tolist()
        mean_passes = float(passes) / (self._stage_size * self._pipeline.size)
        if mean_passes > groups / replicas + 1e-6:
            raise _too_many_passes(round(mean_passes), round(groups / replicas))

        factor: float | None = 1.0
        if self._scale and groups:
            factor = self._scale.factor(probes, max(round(groups / replicas), 1), loss_scale)
        if factor is None:
            return None
        hooked_squares = float(squares) / tensor_parallel * (factor / loss_scale) ** 2
        return GroupSums._make([hooked_squares, groups, *others, replicas])


def _too_many_passes(passes: int, batches: int) -> Exception:
    fix = (
        f"it saw {passes} gradients of one parameter in {batches} micro-batches; call "
        "monitor.add_micro_batch(tokens) once for each backward pass, and checkpoint activations "
        "with use_reentrant=False."
    )
    return refusal("log_noise_scale", True, fix)
