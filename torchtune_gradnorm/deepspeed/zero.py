"""The gradient source for DeepSpeed ZeRO. This reads DeepSpeed's private state.

Each rank holds, for each parameter, at most one run of elements within a flat fp32 partition.
"""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import deepspeed
import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor.names import parameter_names
from torchtune_gradnorm.monitor.reduce.index import LocalParameter
from torchtune_gradnorm.monitor.reduce.replicas import Sharding
from torchtune_gradnorm.monitor.reduce.sums import local_sums, unscaled
from torchtune_gradnorm.monitor.result import StepResult
from torchtune_gradnorm.monitor.source import GradientSource, OptimizerState

TESTED_VERSION = "0.20"
# The engine's own norm is the less exact one: ATen's CPU norm drifts by percents.
_NORM_TOLERANCE = 0.05


@contextlib.contextmanager
def _overridden(owner: object, **attributes: object) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)


class _Place(NamedTuple):
    flat: int
    start: int
    length: int

    def within(self, flat: Tensor) -> Tensor:
        return flat.detach().view(-1).narrow(0, self.start, self.length)


class ZeroGradients(GradientSource):
    """What the ZeRO optimizers share. `zero_gradients` picks the subclass."""

    flats: list[Tensor]

    def __init__(self, engine: Any) -> None:
        self.zero = engine.optimizer
        self.places = self.find_places()
        held = {parameter for group in self.model_groups() for parameter in group}
        names = {p: name for p, name in parameter_names(engine.module).items() if p in held}
        sharding = Sharding(shards=torch.distributed.get_world_size(), replica=0)
        self.tensors, self.device = list(names), engine.device
        self.parameters = [
            LocalParameter(name, getattr(p, "ds_numel", p.numel()), p, sharding)
            for p, name in names.items()
        ]
        self._limit = math.inf  # Of the coming step's norm, where a guard sets one.

    @abc.abstractmethod
    def model_groups(self) -> list[list[Tensor]]: ...

    @abc.abstractmethod
    def find_places(self) -> dict[Tensor, _Place]: ...

    @abc.abstractmethod
    def gradients(self) -> list[Tensor | None]: ...

    @abc.abstractmethod
    def skip_step(self, step: Callable[[], None]) -> None:
        """Run the optimizer's `step` down the path that it takes for an overflow."""

    def group_of(self, flat: int) -> dict[str, Any]:
        return self.zero.optimizer.param_groups[flat]

    def pieces_of(self, flats: list[Any]) -> list[Tensor | None]:
        places = map(self.places.get, self.tensors)
        return [place and place.within(flats[place.flat]) for place in places]

    def loss_scale(self) -> float | None:
        scale = float(getattr(self.zero, "loss_scale", 1.0))
        return None if scale == 1 else scale

    def local_sums(self, detail: bool) -> Tensor:
        return unscaled(local_sums(self.gradients(), detail=detail), self.loss_scale())

    def clip(self, factor: float, norm: float) -> None:
        self._limit = factor * norm

    def skip(self) -> None:
        """`surround_step` does it, as the engine's step must run in any case."""

    def surround_step(
        self, before_step: Callable[[], bool], after_step: Callable[[], StepResult]
    ) -> None:
        """The engine steps inside `backward`, where no callback can look."""
        step = functools.partial(type(self.zero).step, self.zero)  # Not an earlier wrapper.

        def monitored_step() -> None:
            self._limit, scale = math.inf, self.loss_scale() or 1.0
            if not before_step():
                self.skip_step(step)
                after_step()
                return
            limit = min(self.zero.clip_grad or math.inf, self._limit)
            with _overridden(
                self.zero, clip_grad=limit if limit < math.inf else self.zero.clip_grad
            ):
                step()
            self._check_norm(after_step(), self.engine_norm(scale))

        self.zero.step = monitored_step

    def engine_norm(self, loss_scale: float) -> float:
        """The norm that the engine found at the step which ran with `loss_scale`."""
        return float(self.zero._global_grad_norm)

    def _check_norm(self, result: StepResult, theirs: float) -> None:
        if result.norm is None or not math.isfinite(result.norm):
            return
        if 0 <= theirs < math.inf and not math.isclose(
            result.norm, theirs, rel_tol=_NORM_TOLERANCE, abs_tol=1e-12
        ):
            raise SettingError(
                f"At step {result.step} we read a gradient norm of {result.norm:.6g} and "
                f"DeepSpeed {deepspeed.__version__} {theirs:.6g}, so we misread this set-up: use "
                f"deepspeed {TESTED_VERSION} with plain ZeRO 1, 2 or 3, or do not attach."
            )

    def optimizer_state(self) -> OptimizerState:
        """A torch optimizer over views of the flat weights and moments, one for each parameter."""
        inner = self.zero.optimizer
        states = [inner.state.get(flat, {}) for flat in self.flats]
        places = [self.places.get(parameter, _Place(0, 0, 0)) for parameter in self.tensors]
        weights = [place.within(self.flats[place.flat]) for place in places]
        groups: list[dict[str, Any]] = [
            self.group_of(flat) | {"params": []} for flat in range(len(self.flats))
        ]
        for place, weight in zip(places, weights, strict=True):
            groups[place.flat]["params"].append(weight)

        is_deepspeed_adam = type(inner).__name__ in ("FusedAdam", "DeepSpeedCPUAdam") and all(
            group["bias_correction"] and not group.get("amsgrad") for group in groups
        )
        if not ((type(inner) in (Adam, AdamW) or is_deepspeed_adam) and all(states)):
            unknown = type(type(inner).__name__, (Optimizer,), {})
            return OptimizerState([unknown(groups, {})], weights, [True] * len(weights))
        decoupled = getattr(inner, "adam_w_mode", False)
        view = Adam(groups, decoupled_weight_decay=bool(decoupled))
        for place, weight in zip(places, weights, strict=True):
            view.state[weight] = {
                key: torch.as_tensor(value) if key == "step" else place.within(value)
                for key, value in states[place.flat].items()
            }
        return OptimizerState([view], weights, [True] * len(weights))


class _Stage1And2(ZeroGradients):
    def model_groups(self) -> list[list[Tensor]]:
        return self.zero.bit16_groups

    def find_places(self) -> dict[Tensor, _Place]:
        zero, places = self.zero, {}
        self.flats = zero.single_partition_of_fp32_groups
        for flat, parameters in enumerate(zero.params_in_partition):
            rank = torch.distributed.get_rank(zero.real_dp_process_group[flat])
            for parameter in parameters:
                key = zero.get_param_id(parameter)
                start = int(zero.grad_partition_insertion_offset[flat][rank][key])
                left = parameter.numel() - int(zero.grad_start_offset[flat][rank][key])
                count = min(left, int(zero.partition_size[flat]) - start)
                places[parameter] = _Place(flat, start, count)
        return places

    def gradients(self) -> list[Tensor | None]:
        if self.zero.cpu_offload:
            self.zero._wait_for_offload_copies()
            return self.pieces_of([flat.grad for flat in self.flats])
        pieces: dict[Tensor, Tensor] = {}
        for flat, parameters in enumerate(self.zero.params_in_partition):
            averaged = self.zero.averaged_gradients[flat]
            unpadded = [piece for piece in averaged if not getattr(piece, "_zero_padding", False)]
            pieces.update(zip(parameters, unpadded, strict=False))  # The last may be padding too.
        return [pieces.get(parameter) for parameter in self.tensors]

    def skip_step(self, step: Callable[[], None]) -> None:
        def overflow(**_: Any) -> None:
            self.zero.overflow = True

        with _overridden(self.zero, check_grad_overflow=True, check_overflow=overflow):
            step()


class _Stage1InBfloat16(ZeroGradients):
    """What DeepSpeed builds for stage 1 with bf16 weights and fp32 accumulation."""

    def model_groups(self) -> list[list[Tensor]]:
        return self.zero.bf16_groups

    def find_places(self) -> dict[Tensor, _Place]:
        self.flats = self.zero.fp32_groups_flat_partition
        return {
            parameter: _Place(
                flat, mapping.hp_fragment_address.start, mapping.hp_fragment_address.numel
            )
            for flat, group in enumerate(self.zero.bf16_groups)
            for parameter in group
            if (mapping := parameter._hp_mapping)
        }

    def gradients(self) -> list[Tensor | None]:
        return self.pieces_of(self.zero.fp32_groups_gradient_flat_partition)

    def skip_step(self, step: Callable[[], None]) -> None:
        self.zero.overflow, self.zero._global_grad_norm = True, math.inf
        self.zero.clear_hp_grads()
        self.zero.clear_lp_grads()


class _Stage3(ZeroGradients):
    def model_groups(self) -> list[list[Tensor]]:
        return self.zero.fp16_groups

    def find_places(self) -> dict[Tensor, _Place]:
        zero, places = self.zero, {}
        self.flats = zero.fp32_partitioned_groups_flat
        rank = torch.distributed.get_rank(zero.dp_process_group)
        for parameter in (parameter for group in zero.fp16_groups for parameter in group):
            flat, start, padded = zero.grad_position[zero.get_param_id(parameter)]
            count = min(max(parameter.ds_numel - rank * padded, 0), padded)
            places[parameter] = _Place(flat, start, count)
        return places

    def group_of(self, flat: int) -> dict[str, Any]:
        return super().group_of(self.zero.sub_group_to_group_id[flat])

    def engine_norm(self, loss_scale: float) -> float:
        # Stage 3 divides by the scale that it has just chosen for the next step.
        return super().engine_norm(loss_scale) * (self.loss_scale() or 1.0) / loss_scale

    def gradients(self) -> list[Tensor | None]:
        # `safe_get_local_grad` would copy each of these to fp32 on the GPU.
        read = self.zero._get_fp32_grad_state_partition
        return [read(p, False)[0].view(-1)[: self.places[p].length] for p in self.tensors]

    def skip_step(self, step: Callable[[], None]) -> None:
        def overflow(**_: Any) -> None:
            self.zero.overflow = True

        with _overridden(self.zero, _overflow_check_and_loss_scale_update=overflow):
            step()


_KINDS: dict[str, Callable[[Any], ZeroGradients]] = {
    "DeepSpeedZeroOptimizer": _Stage1And2,
    "BF16_Optimizer": _Stage1InBfloat16,
    "DeepSpeedZeroOptimizer_Stage3": _Stage3,
}


def zero_gradients(engine: Any) -> ZeroGradients:
    if not deepspeed.__version__.startswith(f"{TESTED_VERSION}."):
        raise SettingError(
            f"deepspeed {deepspeed.__version__} is untested, and we rely on its private state to "
            f'read and skip steps: pip install "deepspeed=={TESTED_VERSION}.*".'
        )
    zero = engine.optimizer
    unserved = {
        "ZeRO stage 0": not engine.zero_optimization_stage(),
        type(zero).__name__: type(zero).__name__ not in _KINDS,
        "mixture-of-experts layers": engine.has_moe_layers,
        "tensor, pipeline or sequence parallelism": engine.mpu is not None,
        "offload to NVMe": getattr(zero, "swap_optimizer", False),
        "the Muon optimizer": "muon" in type(getattr(zero, "optimizer", None)).__name__.lower(),
        "torch_autocast in fp16": getattr(zero, "torch_autocast_gradscaler", None),
        "compute_grad_norm=false": not getattr(zero, "compute_grad_norm", True),
    }
    for cause in filter(unserved.get, unserved):
        raise SettingError(
            f"We cannot read DeepSpeed's gradients exactly with {cause}: use plain ZeRO 1, 2 or 3."
        )
    try:
        return _KINDS[type(zero).__name__](engine)
    except AttributeError as error:
        raise SettingError(
            f"deepspeed {deepspeed.__version__} has changed ({error}): install {TESTED_VERSION}."
        ) from error
