"""The gradient source for a DeepSpeed engine: what all its optimizers share.

Each rank holds, for each parameter, at most one run of elements within a flat fp32 tensor.
"""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from torchtune_gradnorm.deepspeed.layout import EngineLayout
from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor.reduce.shards import scale_
from torchtune_gradnorm.monitor.reduce.sums import local_sums, unscaled
from torchtune_gradnorm.monitor.result import StepResult
from torchtune_gradnorm.monitor.source import GradientSource, OptimizerState

TESTED_VERSION = "0.20"
# The engine's own norm is the less exact one: ATen's CPU norm drifts by percents.
_NORM_TOLERANCE = 0.05


@contextlib.contextmanager
def overridden(owner: object, **attributes: object) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)


class Place(NamedTuple):
    """`length` elements from `start` in a flat tensor, which are those from `offset` in theirs."""

    flat: int
    start: int
    length: int
    offset: int = 0

    def within(self, flat: Tensor) -> Tensor:
        return flat.detach().reshape(-1).narrow(0, self.start, self.length)


_NOWHERE = Place(0, 0, 0)


class EngineGradients(GradientSource):
    """`zero.zero_gradients` picks the subclass.

    Where every rank trains the whole model, the engine's own norm is right, and it goes on
    clipping by that. In other layouts its norm may be wrong, so its limit becomes the monitor's.

    Attributes:
        engine_limit: The engine's `gradient_clipping`, or inf.
        backward_passes: Those since the last step, where the caller counts them.
    """

    flats: list[Tensor]

    def __init__(self, engine: Any) -> None:
        self.engine, self.zero, self.device = engine, engine.optimizer, engine.device
        self._layout = layout = EngineLayout(engine)
        self.pipeline_group, self.ties = layout.pipeline_group, layout.ties
        self.find_parameters()
        self._engine_clips = layout.is_data_parallel_only
        self.engine_limit = engine.gradient_clipping() or math.inf
        if not self._engine_clips and self.engine_limit < math.inf:
            self.max_norm = self.engine_limit
        self._limit = math.inf  # Of the coming step's norm, where the monitor sets one.
        self.backward_passes = 0

    def find_parameters(self) -> None:
        self.places = self.find_places()
        numbers = {p: number for number, group in enumerate(self.model_groups()) for p in group}
        self.tensors, parameters = [p for p in self._layout.names if p in numbers], []
        for tensor in self.tensors:
            _, _, length, offset = self.places.get(tensor, _NOWHERE)
            group, run = self.partition_group(numbers[tensor]), range(offset, offset + length)
            parameters.append(self._layout.local_parameter(tensor, group, run))
        self.parameters = parameters

    @abc.abstractmethod
    def model_groups(self) -> list[list[Tensor]]: ...

    @abc.abstractmethod
    def find_places(self) -> dict[Tensor, Place]: ...

    @abc.abstractmethod
    def pieces(self) -> dict[Tensor, Tensor | None]:
        """Views of the gradients that the optimizer will step on, by their parameters."""

    @abc.abstractmethod
    def skip_step(self, step: Callable[[], None]) -> None:
        """Run the optimizer's `step` down the path that it takes for an overflow."""

    def partition_group(self, number: int) -> dist.ProcessGroup | None:
        """The ranks over which ZeRO splits that one of the `model_groups`."""
        return self.zero.real_dp_process_group[number]

    def group_numbers(self) -> list[int]:
        """For each flat tensor, its parameter group in the inner optimizer."""
        groups = self._inner().param_groups
        numbers = {flat: number for number, group in enumerate(groups) for flat in group["params"]}
        return [numbers[flat] for flat in self.flats]

    def engine_norm(self, loss_scale: float) -> float:
        """The norm that the engine found at the step which ran with `loss_scale`."""
        return float(self.zero._global_grad_norm)

    def pieces_of(self, flats: list[Any]) -> dict[Tensor, Tensor | None]:
        return {tensor: place.within(flats[place.flat]) for tensor, place in self.places.items()}

    def gradients(self) -> list[Tensor | None]:
        return list(map(self.pieces().get, self.tensors))

    def loss_scale(self) -> float | None:
        scale = float(getattr(self.zero, "loss_scale", None) or 1.0)
        return None if scale == 1 else scale

    def local_sums(self, detail: bool) -> Tensor:
        return unscaled(local_sums(self.gradients(), detail=detail), self.loss_scale())

    def micro_batches(self) -> list[tuple[float, float, float]]:
        """The engine gives each the same share of the loss, and knows nothing of tokens."""
        engine = self.engine
        if engine.pipeline_parallelism and not engine.is_last_stage():
            return []
        samples = engine.train_micro_batch_size_per_gpu()
        passes = self.backward_passes or engine.gradient_accumulation_steps()
        return [(samples, 0, samples)] * passes

    def clip(self, factor: float, norm: float) -> None:
        if self._engine_clips:
            self._limit = factor * norm
        else:
            scale_([piece for piece in self.pieces().values() if piece is not None], factor)

    def skip(self) -> None:
        """`surround_step` does it, as the engine's step must run in any case."""

    def surround_step(
        self, before_step: Callable[[], bool], after_step: Callable[[], StepResult]
    ) -> None:
        """The engine steps inside `backward` or `train_batch`, where no callback can look."""
        engine, zero = self.engine, self.zero

        def take_model_step(*args: Any, **keywords: Any) -> None:
            self._limit, scale, step = math.inf, self.loss_scale() or 1.0, zero.step
            vars(zero)["overflow"] = False
            is_applied = before_step()

            @functools.wraps(step)  # A scheduler looks for the mark that it left there.
            def monitored_step() -> None:
                # The engine drops the gradients and moves the learning rate straight after this.
                if is_applied:
                    step()
                    self._check_norm(after_step(), scale)
                else:
                    self.skip_step(step)
                    after_step()

            limit = min(self.engine_limit, self._limit)
            limit = limit if is_applied and self._engine_clips and limit < math.inf else 0.0
            with (
                overridden(engine._config, gradient_clipping=limit),
                overridden(zero, clip_grad=limit, step=monitored_step),
            ):
                type(engine)._take_model_step(engine, *args, **keywords)  # Not an earlier wrapper.

        engine._take_model_step = take_model_step

    def _check_norm(self, result: StepResult, loss_scale: float) -> None:
        if result.norm is None or not math.isfinite(result.norm):
            return
        if not self._engine_clips:
            self.engine._global_grad_norm = self.zero._global_grad_norm = result.norm
            return
        theirs = self.engine_norm(loss_scale)
        if 0 <= theirs < math.inf and not math.isclose(
            result.norm, theirs, rel_tol=_NORM_TOLERANCE, abs_tol=1e-12
        ):
            raise SettingError(
                f"At step {result.step} we read a gradient norm of {result.norm:.6g} and "
                f"DeepSpeed {deepspeed.__version__} {theirs:.6g}, so we misread this set-up: use "
                f"deepspeed {TESTED_VERSION} with plain ZeRO 1, 2 or 3, or do not attach."
            )

    def _inner(self) -> Any:
        return getattr(self.zero, "optimizer", self.zero)

    def optimizer_state(self) -> OptimizerState:
        """A torch optimizer over views of the flat weights and moments, one for each parameter."""
        inner, numbers = self._inner(), self.group_numbers()
        states = [inner.state.get(flat, {}) for flat in self.flats]
        places = [self.places.get(tensor, _NOWHERE) for tensor in self.tensors]
        weights = [place.within(self.flats[place.flat]) for place in places]
        groups: list[dict[str, Any]] = [group | {"params": []} for group in inner.param_groups]
        for place, weight in zip(places, weights, strict=True):
            groups[numbers[place.flat]]["params"].append(weight)

        is_deepspeed_adam = type(inner).__name__ in ("FusedAdam", "DeepSpeedCPUAdam") and all(
            group["bias_correction"] and not group.get("amsgrad") for group in groups
        )
        if not ((type(inner) in (Adam, AdamW) or is_deepspeed_adam) and all(states)):
            unknown = type(type(inner).__name__, (Optimizer,), {})
            return OptimizerState([unknown(groups, {})], weights, [True] * len(weights))
        decoupled = getattr(inner, "adam_w_mode", False)
        view = Adam(groups, decoupled_weight_decay=bool(decoupled))
        # FusedAdam counts a group's steps in the state of its last tensor.
        counts = dict(zip(numbers, (state["step"] for state in states), strict=True))
        for place, weight in zip(places, weights, strict=True):
            state = states[place.flat]
            step = counts[numbers[place.flat]] if is_deepspeed_adam else state["step"]
            view.state[weight] = {
                key: torch.as_tensor(step) if key == "step" else place.within(value)
                for key, value in state.items()
            }
        return OptimizerState([view], weights, [True] * len(weights))
