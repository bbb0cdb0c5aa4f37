"""The same metrics, guards and verdict in Lightning's Trainer. See docs/lightning.md."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor import GradMonitor, Mean
from torchtune_gradnorm.monitor.options import Options
from torchtune_gradnorm.monitor.origin import OriginFinder
from torchtune_gradnorm.monitor.reduce.means import add_into, global_means
from torchtune_gradnorm.parsing import refusal

if find_spec("lightning") or not find_spec("pytorch_lightning"):
    from lightning.pytorch import Callback
    from lightning.pytorch.utilities.data import extract_batch_size
else:  # Either package's Trainer takes the other's callbacks.
    from pytorch_lightning import Callback
    from pytorch_lightning.utilities.data import extract_batch_size

__all__ = ["GradMonitorCallback"]

# They keep the gradients elsewhere, or reduce them only within the optimizer's step.
_UNFIT_STRATEGIES = {"DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy"}


class GradMonitorCallback(Callback):
    """Measures and guards each optimizer step, and gives the metrics to the Trainer's loggers.

    Each step gains one all-reduce and one host sync, and optimizer metrics one more of each.

    Args:
        output_dir: Where to write the records that `gradnorm report` reads. The Trainer's
            `log_dir` by default, if that is a local folder.
        options: The monitor's keys in docs/keys.md, such as `log_layer_norms`. The Trainer keeps
            its own `log_every_n_steps`.

    Attributes:
        monitor: The latest fit's, with its `metrics` and `verdict`. None before the first.

    Raises:
        SettingError: Here or in `fit()`, for a set-up that cannot give exact values.
    """

    def __init__(self, *, output_dir: str | os.PathLike[str] | None = None, **options: Any) -> None:
        if (key := "log_every_n_steps") in options:
            raise refusal(key, options[key], "set it in the Trainer instead.")
        Options.from_keywords(options).refuse_rollback()
        self._output_dir, self._options = output_dir, options
        self._fit: _Fit | None = None
        self._loaded: dict[str, Any] = {}

    @property
    def monitor(self) -> GradMonitor | None:
        return self._fit.monitor if self._fit else None

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or (self._fit.state_dict() if self._fit else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def __getstate__(self) -> dict[str, Any]:
        """Lightning pickles callbacks to start ranks. A monitor's hooks cannot go with them."""
        return vars(self) | {"_fit": None, "_loaded": self.state_dict()}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            _refuse_unfit(trainer, Options.from_keywords(self._options))

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        state, self._loaded = self.state_dict(), {}
        if self._fit:
            self._fit.close()
        log_dir = trainer.log_dir  # A broadcast, so all ranks ask for it.
        output_dir = self._output_dir or (None if "://" in str(log_dir) else log_dir)
        self._fit = _Fit(trainer, output_dir, self._options, state)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
        assert self._fit
        if trainer.optimizers[0] is not self._fit.optimizer:  # A callback has made a new one.
            self.on_train_start(trainer)
        self._fit.begin_batch(batch)

    def on_train_batch_end(self, *_: Any) -> None:
        assert self._fit
        self._fit.end_batch()

    def on_validation_end(self, trainer: Any, *_: Any) -> None:
        if self._fit and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._fit.add_validation_loss(trainer.callback_metrics.get("val_loss"))

    def on_train_end(self, *_: Any) -> None:
        assert self._fit
        journal = self._fit.monitor.journal
        journal.end_by(None)
        for line in journal.closing_lines():
            journal.warn(line)
        self._fit.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._fit and not self._fit.is_closed:
            if trainer.received_sigterm:
                self._fit.monitor.journal.end("interrupted", "SIGTERM")
            self._fit.monitor.journal.end_by(exception)
            self._fit.close()


class _SkipStep(Exception):
    """Lightning runs backward in the closure of `optimizer.step`, so a skip leaves that call."""


class _Fit:
    """Drives a monitor through one `fit()`. `state` counts only if it is from this very step."""

    def __init__(
        self, trainer: Any, output_dir: Any, options: Mapping[str, Any], state: Mapping[str, Any]
    ) -> None:
        self._trainer, self.optimizer, self.is_closed = trainer, trainer.optimizers[0], False
        self.monitor = monitor = GradMonitor(
            trainer.lightning_module,
            trainer.lightning_module.optimizers(),  # Wrapped, and so with its loss scaler.
            output_dir=output_dir,
            process_group=getattr(trainer.model, "process_group", None),
            explain=lambda incident: self._origins.explain(incident),
            log_every_n_steps=trainer.log_every_n_steps or 50,  # 0 turns only the loggers off.
            **options,
        )
        if trainer.gradient_clip_val and trainer.gradient_clip_algorithm != "value":
            monitor.journal.facts["clip_grad_norm"] = trainer.gradient_clip_val
        if 0 < (planned := trainer.estimated_stepping_batches) < math.inf:
            monitor.journal.facts["planned_steps"] = planned
        if state.get("steps") != trainer.global_step:
            state = monitor.state_dict() | {"steps": trainer.global_step}
        monitor.load_state_dict(state)
        # A replay would repeat whatever `training_step` logs and counts.
        device = trainer.strategy.root_device
        self._origins = OriginFinder(trainer.lightning_module, monitor.ranks, device, "trainer")
        self._means: dict[str, Mean] = {}
        self._batch_size: int | None = state.get("batch_size")
        self._during_batch = contextlib.ExitStack()
        self._outside_batches = contextlib.ExitStack()  # Never closed, as the hooks outlive a fit.
        self._outside_batches.enter_context(monitor.paused())

    def state_dict(self) -> dict[str, Any]:
        return self.monitor.state_dict() | {"batch_size": self._batch_size}

    def close(self) -> None:
        self.is_closed = True
        self._during_batch.close()
        self._origins.close()

    def begin_batch(self, batch: Any) -> None:
        """No callback hook has the unscaled loss, or can leave out a step. The strategy is wrapped
        for one batch at a time, as a learning-rate search trains in between with no callbacks."""
        strategy, during = self._trainer.strategy, self._during_batch
        during.close()  # A batch that the module passes over has no end.
        during.enter_context(self.monitor.paused(False))
        for name, wrapper in {
            "backward": functools.partial(self._backward, strategy.backward, batch),
            "optimizer_step": functools.partial(self._step, strategy.optimizer_step),
        }.items():
            during.callback(setattr, strategy, name, getattr(strategy, name))
            setattr(strategy, name, wrapper)

    def end_batch(self) -> None:
        self._during_batch.close()
        if self.monitor.steps_done != self._trainer.global_step:
            raise SettingError(
                "The module's optimizer_step did not call optimizer.step(closure) exactly once: "
                "do that, or use GradMonitor with manual optimization."
            )

    def add_validation_loss(self, loss: Tensor | None) -> None:
        own = {} if loss is None else {"val_loss": Mean(loss, 1)}
        if means := global_means(own, self.monitor.ranks):  # `self.log` leaves each rank its own.
            self.monitor.journal.record_metrics(means)
            self.monitor.add_validation_loss(means["val_loss"])

    def _backward(self, original: Callable[..., Any], batch: Any, loss: Tensor, *rest: Any) -> Any:
        # Lightning has divided by this, also where an epoch's last step has fewer batches.
        add_into(self._means, {"loss": Mean(loss, 1 / self._trainer.accumulate_grad_batches)})
        self._origins.add_loss(loss)
        if self.monitor.wants_micro_batches:
            size = extract_batch_size(batch)
            # Each batch has the same share of the loss, even a short one.
            self._batch_size = self._batch_size or self.monitor.ranks.broadcast(size)
            self.monitor.add_micro_batch(size, weight=self._batch_size)
        return original(loss, *rest)

    def _step(
        self, original: Callable[..., Any], optimizer: Any, closure: Any, *args: Any, **rest: Any
    ) -> Any:
        calls = 0

        def closure_and_decision() -> Any:
            nonlocal calls
            if (calls := calls + 1) > 1:
                raise SettingError(
                    f"{type(optimizer).__name__} makes several gradients in one step, so a step "
                    "has no one norm: use another optimizer."
                )
            loss = closure()
            if loss is None and getattr(self._trainer.precision_plugin, "scaler", None):
                optimizer.zero_grad()  # Lightning will not step, so these are no step's gradients.
            means, self._means = self._means, {}
            if not self.monitor.before_step({**means, "lr": optimizer.param_groups[0]["lr"]}):
                raise _SkipStep
            return loss

        output = None
        with contextlib.suppress(_SkipStep):
            output = original(optimizer, closure_and_decision, *args, **rest)
        self._origins.clear()
        self._log(self.monitor.after_step())
        return output

    def _log(self, metrics: Mapping[str, float]) -> None:
        """`self.log` would make a metric object for each layer, and round it to fp32."""
        trainer = self._trainer
        ours = {key: value for key, value in metrics.items() if key not in ("loss", "lr")}
        trainer.callback_metrics.update(
            {key: torch.tensor(float(value)) for key, value in ours.items() if "/" not in key}
        )
        if self.monitor.result.should_log and trainer.log_every_n_steps:
            for logger in trainer.loggers:
                logger.log_metrics(ours, step=trainer.global_step)


def _refuse_unfit(trainer: Any, options: Options) -> None:
    for name in _UNFIT_STRATEGIES & {kind.__name__ for kind in type(trainer.strategy).__mro__}:
        raise SettingError(f"{name} hides the gradients: use DDP or ModelParallelStrategy.")
    if not trainer.lightning_module.automatic_optimization:
        raise SettingError(
            "With manual optimization a callback cannot tell what one step is: call "
            "GradMonitor(self, self.optimizers()).step() in training_step instead."
        )
    if options.clip_grad_norm is not None and trainer.gradient_clip_val:
        fix = "the Trainer's gradient_clip_val clips too; set only one of them."
        raise refusal("clip_grad_norm", options.clip_grad_norm, fix)
    if options.log_noise_scale:
        mesh = getattr(trainer.lightning_module, "device_mesh", None)
        ranks = mesh["data_parallel"].size() if mesh else trainer.world_size
        if ranks * trainer.accumulate_grad_batches < 2:
            fix = (
                "it compares micro-batches; set accumulate_grad_batches=2, at half the batch size."
            )
            raise refusal("log_noise_scale", True, fix)
