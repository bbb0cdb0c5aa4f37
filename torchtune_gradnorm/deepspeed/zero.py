"""Where each of DeepSpeed's optimizers keeps the gradients. This reads their private state."""

import math
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
from torch import Tensor
from torch.optim import Optimizer

from torchtune_gradnorm.deepspeed.source import TESTED_VERSION, EngineGradients, Place, overridden
from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor.source import OptimizerState


class _Stage0(EngineGradients):
    """In fp32 the engine steps a torch optimizer on `parameter.grad`, whole on every rank."""

    def model_groups(self) -> list[list[Tensor]]:
        groups = self.zero.param_groups
        return [[p for p in g["params"] if p.requires_grad or p.grad is not None] for g in groups]

    def partition_group(self, number: int) -> None:
        return None

    def find_places(self) -> dict[Tensor, Place]:
        held = [parameter for group in self.model_groups() for parameter in group]
        self.flats = self.masters() or held
        return {parameter: Place(flat, 0, parameter.numel()) for flat, parameter in enumerate(held)}

    def masters(self) -> list[Tensor]:
        return []

    def pieces(self) -> dict[Tensor, Tensor | None]:
        return {parameter: parameter.grad for parameter in self.places}

    def engine_norm(self, loss_scale: float) -> float:
        return math.nan  # The engine keeps none, and `.grad` cannot be misread.

    def skip_step(self, step: Callable[[], None]) -> None:
        self.zero.overflow = True  # The engine then holds the schedule back.


class _Stage0InFloat32(_Stage0):
    def refresh(self, *, sizes: bool) -> None:
        """Only this optimizer can take up parameters that were frozen when the engine was made."""
        held = (parameter for group in self.model_groups() for parameter in group)
        if list(map(id, held)) != list(map(id, self.places)):
            self.find_parameters()

    def optimizer_state(self) -> OptimizerState:
        if not type(self.zero).__module__.startswith("deepspeed."):
            stepped = [tensor.grad is not None for tensor in self.tensors]
            return OptimizerState([self.zero], self.tensors, stepped)
        return super().optimizer_state()


class _Stage0Unfused(_Stage0):
    """With bf16 weights, each has an fp32 master."""

    def model_groups(self) -> list[list[Tensor]]:
        return self.zero.fp16_groups

    def masters(self) -> list[Tensor]:
        return [master for group in self.zero.fp32_groups for master in group]

    def skip_step(self, step: Callable[[], None]) -> None:
        self.zero._skip_invalid_grad_norm()


class _Stage0Fused(_Stage0Unfused):
    """For FusedAdam, each group's masters lie in one flat tensor."""

    def find_places(self) -> dict[Tensor, Place]:
        self.flats, places = self.zero.fp32_groups_flat, {}
        for flat, group in enumerate(self.model_groups()):
            start = 0
            for parameter in group:
                places[parameter] = Place(flat, start, parameter.numel())
                start += parameter.numel()
        return places


class _Stage1And2(EngineGradients):
    def model_groups(self) -> list[list[Tensor]]:
        return self.zero.bit16_groups

    def find_places(self) -> dict[Tensor, Place]:
        zero, places = self.zero, {}
        self.flats = zero.single_partition_of_fp32_groups
        for flat, parameters in enumerate(zero.params_in_partition):
            rank = torch.distributed.get_rank(zero.real_dp_process_group[flat])
            for parameter in parameters:
                key = zero.get_param_id(parameter)
                start = int(zero.grad_partition_insertion_offset[flat][rank][key])
                offset = int(zero.grad_start_offset[flat][rank][key])
                count = min(parameter.numel() - offset, int(zero.partition_size[flat]) - start)
                places[parameter] = Place(flat, start, count, offset)
        return places

    def pieces(self) -> dict[Tensor, Tensor | None]:
        if self.zero.cpu_offload:
            self.zero._wait_for_offload_copies()
            return self.pieces_of([flat.grad for flat in self.flats])
        pieces: dict[Tensor, Tensor | None] = {}
        for flat, parameters in enumerate(self.zero.params_in_partition):
            averaged = self.zero.averaged_gradients[flat]
            unpadded = [piece for piece in averaged if not getattr(piece, "_zero_padding", False)]
            pieces.update(zip(parameters, unpadded, strict=False))  # The last may be padding too.
        return pieces

    def skip_step(self, step: Callable[[], None]) -> None:
        def overflow(**_: Any) -> None:
            self.zero.overflow = True

        with overridden(self.zero, check_grad_overflow=True, check_overflow=overflow):
            step()


class _Stage1InBfloat16(EngineGradients):
    """What DeepSpeed builds for stage 1 with fp32 accumulation, and for a pipeline, in bf16."""

    def model_groups(self) -> list[list[Tensor]]:
        return self.zero.bf16_groups

    def find_places(self) -> dict[Tensor, Place]:
        self.flats = self.zero.fp32_groups_flat_partition
        places = {}
        for flat, group in enumerate(self.zero.bf16_groups):
            for parameter in group:
                if mapping := parameter._hp_mapping:
                    in_flat, in_parameter = mapping.hp_fragment_address, mapping.lp_fragment_address
                    places[parameter] = Place(
                        flat, in_flat.start, in_flat.numel, in_parameter.start
                    )
        return places

    def pieces(self) -> dict[Tensor, Tensor | None]:
        return self.pieces_of(self.zero.fp32_groups_gradient_flat_partition)

    def skip_step(self, step: Callable[[], None]) -> None:
        self.zero.overflow, self.zero._global_grad_norm = True, math.inf
        self.zero.clear_hp_grads()
        self.zero.clear_lp_grads()


class _Stage3(EngineGradients):
    def model_groups(self) -> list[list[Tensor]]:
        return self.zero.fp16_groups

    def find_places(self) -> dict[Tensor, Place]:
        zero, places = self.zero, {}
        self.flats = zero.fp32_partitioned_groups_flat
        rank = torch.distributed.get_rank(zero.dp_process_group)
        for parameter in (parameter for group in zero.fp16_groups for parameter in group):
            flat, start, padded = zero.grad_position[zero.get_param_id(parameter)]
            count = min(max(parameter.ds_numel - rank * padded, 0), padded)
            places[parameter] = Place(flat, start, count, rank * padded)
        return places

    def partition_group(self, number: int) -> Any:
        return self.zero.dp_process_group

    def group_numbers(self) -> list[int]:
        return [self.zero.sub_group_to_group_id[flat] for flat in range(len(self.flats))]

    def engine_norm(self, loss_scale: float) -> float:
        # Stage 3 divides by the scale that it has just chosen for the next step.
        return super().engine_norm(loss_scale) * (self.loss_scale() or 1.0) / loss_scale

    def pieces(self) -> dict[Tensor, Tensor | None]:
        # `safe_get_local_grad` would copy each of these to fp32 on the GPU.
        read = self.zero._get_fp32_grad_state_partition
        return {p: read(p, False)[0].view(-1)[: place.length] for p, place in self.places.items()}

    def skip_step(self, step: Callable[[], None]) -> None:
        def overflow(**_: Any) -> None:
            self.zero.overflow = True

        with overridden(self.zero, _overflow_check_and_loss_scale_update=overflow):
            step()


_KINDS: dict[str, Callable[[Any], EngineGradients]] = {
    "FP16_UnfusedOptimizer": _Stage0Unfused,
    "FP16_Optimizer": _Stage0Fused,
    "DeepSpeedZeroOptimizer": _Stage1And2,
    "BF16_Optimizer": _Stage1InBfloat16,
    "DeepSpeedZeroOptimizer_Stage3": _Stage3,
}


def zero_gradients(engine: Any) -> EngineGradients:
    """The source for this engine, or a `SettingError` that names what rules it out."""
    if not deepspeed.__version__.startswith(f"{TESTED_VERSION}."):
        raise SettingError(
            f"deepspeed {deepspeed.__version__} is untested, and we rely on its private state to "
            f'read and skip steps: pip install "deepspeed=={TESTED_VERSION}.*".'
        )
    zero = engine.optimizer
    is_bare = isinstance(zero, Optimizer) and zero is getattr(engine, "basic_optimizer", None)
    kind = _Stage0InFloat32 if is_bare else _KINDS.get(type(zero).__name__)
    scalers = getattr(zero, "torch_autocast_gradscaler", None), engine.torch_autocast_z0_gradscaler
    unserved = {
        f"the optimizer {type(zero).__name__}": not kind,
        "offload to NVMe": getattr(zero, "swap_optimizer", False),
        "the Muon optimizer": "muon" in type(getattr(zero, "optimizer", zero)).__name__.lower(),
        "fp16 at stage 0, where the engine divides by a loss scale that it never applied": (
            engine.fp16_enabled() and not engine.zero_optimization_stage()
        ),
        "torch_autocast in fp16": any(scalers),
        "compute_grad_norm=false": not getattr(zero, "compute_grad_norm", True),
    }
    for cause in filter(unserved.get, unserved):
        raise SettingError(
            f"We cannot read DeepSpeed's gradients exactly with {cause}: use plain ZeRO 1, 2 or 3."
        )
    assert kind
    try:
        return kind(engine)
    except AttributeError as error:
        raise SettingError(
            f"deepspeed {deepspeed.__version__} has changed ({error}): install {TESTED_VERSION}."
        ) from error
