"""Drives a `GradMonitor` from a Trainer's loop, and adds its metrics to the Trainer's log."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.hf.gradients import TrainerGradients
from torchtune_gradnorm.hf.micro_batches import add_micro_batch
from torchtune_gradnorm.hf.refusals import refuse_unfit
from torchtune_gradnorm.hf.replay import cannot_replay, replay_of
from torchtune_gradnorm.hf.rewards import reward_metrics
from torchtune_gradnorm.hf.sample_ids import number_samples
from torchtune_gradnorm.hf.samples import StepSamples
from torchtune_gradnorm.monitor import GradientSource, GradMonitor, Mean, StepResult
from torchtune_gradnorm.monitor.origin import OriginFinder
from torchtune_gradnorm.records.incident import Incident

_STATE_KEY = "torchtune_gradnorm"
_SHOWN_ARGUMENTS = ("learning_rate", "weight_decay", "warmup_steps", "seed", "bf16", "fp16")
_PER_LAYER_PREFIXES = (
    "l2_norm/",
    "abs_mean/",
    "abs_max/",
    "update_ratio/",
    "activations/rms/",
    "activations/abs_max/",
)


def attach(trainer: Trainer, **options: Any) -> None:
    """Add our metrics and guards to a Trainer. Call it on all ranks, before `train()`.

    Each step gains one all-reduce and one host sync, and optimizer metrics one more of each.

    Args:
        trainer: It keeps its own `max_grad_norm` and `logging_steps`.
        options: The monitor's other keys in docs/keys.md, such as `log_layer_norms`.

    Raises:
        SettingError: Here or in `train()`, for a set-up that cannot give exact values.
    """
    if callback_of(trainer):
        raise SettingError("This trainer is already attached: give all options in one call.")
    refuse_unfit(trainer, options)

    callback = _GradCallback(trainer, options)
    for printer in trainer.callback_handler.callbacks:
        if isinstance(printer, PrinterCallback | ProgressCallback):
            printer.on_log = functools.partial(_print_without_layers, printer.on_log)
    trainer.add_callback(callback)
    # No callback event sees the gradient before clipping, or a failure, or can add to the log.
    for name in ("train", "get_train_dataloader", "training_step", "log"):
        setattr(trainer, name, functools.partial(getattr(callback, name), getattr(trainer, name)))


def callback_of(trainer: Trainer) -> "_GradCallback | None":
    """Ours, if `trainer` is attached."""
    callbacks = trainer.callback_handler.callbacks
    return next((callback for callback in callbacks if isinstance(callback, _GradCallback)), None)


def _print_without_layers(on_log: Callable[..., Any], *args: Any, logs: Any, **rest: Any) -> Any:
    brief = {key: value for key, value in logs.items() if not key.startswith(_PER_LAYER_PREFIXES)}
    return on_log(*args, logs=brief, **rest)


class _GradCallback(TrainerCallback):
    monitor: GradMonitor
    _origins: OriginFinder

    def __init__(self, trainer: Trainer, options: Mapping[str, Any]) -> None:
        self._trainer, self._options = trainer, options
        self._during_training = contextlib.ExitStack()
        self._loss: Tensor | None = None  # This rank's, summed over the step's micro-batches.
        self._targets: Any = None  # The Trainer's count for the step, if it has one.
        self._is_training = False

    def train(self, original: Callable[..., Any], *args: Any, **rest: Any) -> Any:
        self._is_training = True
        try:
            with self._during_training:
                result = original(*args, **rest)
        finally:
            self._is_training = False
        for line in self.monitor.journal.closing_lines():
            self.monitor.journal.warn(line)
        return result

    def get_train_dataloader(self, original: Callable[[], Any]) -> Any:
        return number_samples(original()) if self._is_training else original()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, self._loss = self._trainer, None
        self._during_training.close()  # `auto_find_batch_size` begins again within one `train()`.
        self.monitor = monitor = GradMonitor(
            trainer.model,
            trainer.optimizer,
            source=self._source(),
            output_dir=args.output_dir,
            explain=self._explain,
            log_every_n_steps=state.logging_steps or 1,
            **self._options,
        )
        monitor.journal.facts |= {
            "clip_grad_norm": args.max_grad_norm or None,
            "planned_steps": state.max_steps,
            "rate_key": "learning_rate",
            "samples_per_step": trainer.get_total_train_batch_size(args),
            "ranks": args.world_size,
        } | {key: getattr(args, key) for key in _SHOWN_ARGUMENTS}
        self._samples = StepSamples(trainer, monitor)
        saved = state.stateful_callbacks.get(_STATE_KEY) or monitor.state_dict()
        monitor.load_state_dict(saved | {"steps": state.global_step})
        self._origins = OriginFinder(
            trainer.model_wrapped, monitor.ranks, args.device, cannot_replay(trainer)
        )
        self._origins.budget.load_state_dict(saved.get("origins", {}))
        self._during_training.callback(self._origins.close)

        backward = trainer.accelerator.backward
        trainer.accelerator.backward = functools.partial(self._backward, backward)
        self._during_training.callback(setattr, trainer.accelerator, "backward", backward)
        self._during_training.enter_context(monitor.paused())
        self._during_training.push(lambda _kind, error, _trace: monitor.journal.end_by(error))

    def _source(self) -> GradientSource:
        if not self._trainer.is_deepspeed_enabled:
            return TrainerGradients(self._trainer)
        from torchtune_gradnorm.deepspeed.zero import zero_gradients

        source = zero_gradients(self._trainer.deepspeed)
        source.surround_step(self._before_step, self._after_step)
        return source

    def training_step(
        self, original: Callable[..., Any], model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> Any:
        trainer, self._targets = self._trainer, num_items_in_batch
        with self.monitor.paused(False), self._samples.watching(model, inputs):
            if self.monitor.wants_micro_batches:
                add_micro_batch(
                    self.monitor, trainer, inputs, counts_tokens=num_items_in_batch is not None
                )
            again = replay_of(trainer, original, model, inputs, num_items_in_batch)
            self._origins.add_micro_batch(again)
            loss = original(model, inputs, num_items_in_batch)
        if trainer.accelerator.sync_gradients and not trainer.is_deepspeed_enabled:
            self._before_step()  # The gradients are now reduced, and not yet clipped.
        return loss

    def _backward(self, original: Callable[..., Any], loss: Tensor, **rest: Any) -> Any:
        """DeepSpeed steps in here, before `training_step` returns the loss."""
        self._loss = loss.detach().float() + (0 if self._loss is None else self._loss)
        self._origins.add_loss(loss)
        return original(loss, **rest)

    def _explain(self, incident: Incident) -> Incident:
        incident = self._origins.explain(self._samples.explain(incident))
        self._loss = None  # A replay's losses are no part of the next step.
        return incident

    def _before_step(self) -> bool:
        loss, self._loss = self._loss, None
        means = {"loss": loss, "lr": self._trainer.optimizer.param_groups[0]["lr"]}
        if loss is not None and isinstance(self._targets, Tensor):  # With none, the loss is 0 / 0.
            has_targets = self._targets.to(loss.device).sum() > 0
            means["loss"] = Mean(loss.where(has_targets, 0), has_targets.float())
        means |= reward_metrics(self._trainer)
        return self.monitor.before_step({k: v for k, v in means.items() if v is not None})

    def _after_step(self) -> StepResult:
        self.monitor.after_step()
        return self.monitor.result

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        if not self._trainer.is_deepspeed_enabled:
            self.monitor.after_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._origins.clear()
        self._samples.end_step()
        origins = {"origins": self._origins.budget.state_dict()}
        state.stateful_callbacks[_STATE_KEY] = self.monitor.state_dict() | origins
        result = self.monitor.result
        if args.logging_strategy == "steps":
            control.should_log |= result.should_log
        else:  # Each log of the Trainer's restarts its mean loss, so ask for no more than we need.
            control.should_log |= result.skipped or self.monitor.options.measures_stats(result.step)

    def log(
        self, original: Callable[..., Any], logs: dict[str, Any], *args: Any, **rest: Any
    ) -> Any:
        if hasattr(self, "monitor") and self.monitor.metrics:
            if "loss" in logs:
                logs.update(
                    {k: v for k, v in self.monitor.metrics.items() if k not in ("loss", "lr")}
                )
                if not math.isfinite(self.monitor.metrics.get("loss", math.nan)):
                    logs["loss"] = math.nan  # The Trainer puts an earlier mean, or 0, in its place.
                self.monitor.log_latest()
            elif "eval_loss" in logs:
                self.monitor.journal.record_metrics({"eval_loss": logs["eval_loss"]})
                self.monitor.add_validation_loss(logs["eval_loss"])
        return original(logs, *args, **rest)
