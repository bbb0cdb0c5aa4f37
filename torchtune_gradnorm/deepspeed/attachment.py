"""Drives a `GradMonitor` from a DeepSpeed engine's own step."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

from deepspeed import DeepSpeedEngine
from torch import Tensor

from torchtune_gradnorm import parsing
from torchtune_gradnorm.deepspeed.zero import zero_gradients
from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor import GradMonitor, Mean, StepResult
from torchtune_gradnorm.monitor.reduce.means import add_into

_STATE_KEY = "torchtune_gradnorm"


def attach(
    engine: Any, *, output_dir: str | os.PathLike[str] | None = None, **options: Any
) -> GradMonitor:
    """Measure, guard and clip each step of a DeepSpeed engine. Call it on all ranks.

    The loop stays as it is. Each step gains one all-reduce and one host sync, and optimizer
    metrics one more of each. The metrics also go to the engine's monitors, and the state into its
    checkpoints.

    Args:
        engine: From `deepspeed.initialize`, or the model from `accelerator.prepare`.
        output_dir: Where to write the records that `gradnorm report` reads.
        options: The monitor's keys in docs/keys.md. `clip_grad_norm` is the engine's
            `gradient_clipping` by default.

    Returns:
        The monitor, whose `metrics` are the latest step's. The engine steps it.

    Raises:
        SettingError: On all ranks, for a set-up that cannot give exact values.
    """
    if not isinstance(engine, DeepSpeedEngine):
        raise SettingError(
            f"attach got a {type(engine).__name__}: pass the engine from deepspeed.initialize, or "
            "the model from accelerator.prepare."
        )
    if "_take_model_step" in vars(engine):
        raise SettingError("This engine is already attached: give all options in one call.")
    return _Attachment(engine, output_dir, options).monitor


class _Attachment:
    def __init__(
        self, engine: Any, output_dir: str | os.PathLike[str] | None, options: dict[str, Any]
    ) -> None:
        self._engine, self._source = engine, zero_gradients(engine)
        self._means: dict[str, Mean] = {}
        options.setdefault("clip_grad_norm", engine.gradient_clipping() or None)
        self._source.engine_limit = self._one_limit(options["clip_grad_norm"])
        self.monitor = GradMonitor(
            engine.module, engine.optimizer, source=self._source, output_dir=output_dir, **options
        )
        self._resume(None)
        self._source.surround_step(self._before_step, self._after_step)
        for name in ("backward", "_take_model_step", "save_checkpoint", "load_checkpoint"):
            ours = getattr(self, f"_{name.lstrip('_')}")
            setattr(engine, name, functools.partial(ours, getattr(engine, name)))

    def _one_limit(self, value: object) -> float:
        """Ours replaces the engine's default, but not a limit that its config states."""
        limit = parsing.limit("clip_grad_norm", value) or math.inf
        stated = self._engine._config._param_dict.get("gradient_clipping")
        if stated and stated != limit:
            fix = f"the engine's config has gradient_clipping={stated}; set one of the two."
            raise parsing.refusal("clip_grad_norm", value, fix)
        return limit

    def _backward(
        self,
        original: Callable[..., Any],
        loss: Tensor,
        retain_graph: bool = False,
        scale_wrt_gas: bool = True,
    ) -> Any:
        result = original(loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)
        # A loss that the engine does not divide is already a share of the step's.
        is_first = not self._source.backward_passes
        add_into(self._means, {"loss": Mean(loss.mean(), scale_wrt_gas or is_first)})
        self._source.backward_passes += 1
        return result

    def _before_step(self) -> bool:
        engine, means, self._means = self._engine, self._means, {}
        if engine.pipeline_parallelism and isinstance(engine.total_loss, Tensor):
            means["loss"] = Mean(engine.total_loss, engine.micro_batches)
        is_applied = self.monitor.before_step(means | {"lr": engine.get_lr()[0]})
        self._source.backward_passes = 0
        return is_applied

    def _after_step(self) -> StepResult:
        self.monitor.after_step()
        return self.monitor.result

    def _take_model_step(self, original: Callable[..., Any], *args: Any, **keywords: Any) -> None:
        original(*args, **keywords)
        engine, result = self._engine, self.monitor.result
        if result.should_log and engine.monitor.enabled and self.monitor.ranks.is_rank_zero:
            events = [
                (f"Train/Samples/{name}", value, engine.global_samples)
                for name, value in result.metrics.items()
                if name not in ("loss", "lr")  # The engine logs these itself.
            ]
            engine.monitor.write_events(events)

    def _save_checkpoint(
        self,
        original: Callable[..., Any],
        save_dir: Any,
        tag: Any = None,
        client_state: dict[str, Any] | None = None,
        *args: Any,
        **keywords: Any,
    ) -> Any:
        client_state = (client_state or {}) | {_STATE_KEY: self.monitor.state_dict()}
        return original(save_dir, tag, client_state, *args, **keywords)

    def _load_checkpoint(self, original: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        path, client_state = original(*args, **keywords)
        if path is not None:
            self._resume((client_state or {}).pop(_STATE_KEY, None))
        return path, client_state

    def _resume(self, saved: dict[str, Any] | None) -> None:
        """The step is the engine's, which a load of the weights alone leaves where it was."""
        steps = self._engine.global_steps
        if not saved or saved["steps"] != steps:
            saved = self.monitor.state_dict()
        self.monitor.load_state_dict(saved | {"steps": steps})
