"""Hands a Trainer's gradients to the core, and the core's metrics to the Trainer's log."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from torchtune_gradnorm.core.group_probe import GroupProbe
from torchtune_gradnorm.core.inspector import Inspector, Outcome
from torchtune_gradnorm.core.journal import Journal
from torchtune_gradnorm.core.layout import Layout, parameter_names
from torchtune_gradnorm.core.options import Options
from torchtune_gradnorm.core.ranks import Ranks
from torchtune_gradnorm.core.sums import local_sums, unscaled
from torchtune_gradnorm.core.updates import UpdateMetrics
from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.hf.plain import PlainGradients
from torchtune_gradnorm.parsing import refusal

if TYPE_CHECKING:
    from torchtune_gradnorm.hf.zero import ZeroGradients

_STATE_KEY = "torchtune_gradnorm"
_PER_LAYER_PREFIXES = ("l2_norm/", "abs_mean/", "abs_max/", "update_ratio/")
_TRAINER_KEYS = {"clip_grad_norm": "max_grad_norm", "log_every_n_steps": "logging_steps"}


def attach(trainer: Trainer, **options: Any) -> None:
    """Add our metrics and guards to `trainer`, before `train()`. `options` are the config keys."""
    for key, theirs in _TRAINER_KEYS.items():
        if key in options:
            raise refusal(key, options[key], f"set {theirs} in TrainingArguments instead.")
    if any(isinstance(other, _GradCallback) for other in trainer.callback_handler.callbacks):
        raise SettingError("This trainer is already attached: give all options in one call.")
    if Options.from_keywords(options).log_noise_scale:
        _refuse_unfit_for_noise_scale(trainer)

    callback = _GradCallback(trainer, options)
    for printer in trainer.callback_handler.callbacks:
        if isinstance(printer, PrinterCallback | ProgressCallback):
            printer.on_log = functools.partial(_print_without_layers, printer.on_log)
    trainer.add_callback(callback)
    # No callback event sees the gradient before clipping, or can add to `log_history`.
    trainer.training_step = functools.partial(callback.training_step, trainer.training_step)
    trainer.log = functools.partial(callback.log, trainer.log)


def _refuse_unfit_for_noise_scale(trainer: Trainer) -> None:
    args, layout = trainer.args, getattr(trainer.accelerator, "parallelism_config", None)
    fixes = {
        "it compares micro-batches; set gradient_accumulation_steps=2 and halve the batch size": (
            args.gradient_accumulation_steps * args.world_size // trainer.get_tp_size() < 2
        ),
        "ranks must weigh tokens alike; set average_tokens_across_devices=True": (
            args.world_size > 1 and not args.average_tokens_across_devices
        ),
        "DataParallel hides each GPU's gradient; launch with torchrun": args.n_gpu > 1,
        "a sequence split over ranks is no independent group; turn that off": (
            layout and (layout.cp_enabled or layout.sp_enabled)
        ),
    }
    for fix in filter(fixes.get, fixes):
        raise refusal("log_noise_scale", True, f"{fix}.")


def _print_without_layers(on_log: Callable[..., Any], *args: Any, logs: Any, **rest: Any) -> Any:
    brief = {key: value for key, value in logs.items() if not key.startswith(_PER_LAYER_PREFIXES)}
    return on_log(*args, logs=brief, **rest)


class _GradCallback(TrainerCallback):
    _probe: GroupProbe

    def __init__(self, trainer: Trainer, keywords: Mapping[str, Any]) -> None:
        self._trainer, self._keywords = trainer, keywords
        self._outcome: Outcome | None = None
        self._is_published = True
        self._source: PlainGradients | ZeroGradients | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        options = Options(**self._keywords, log_every_n_steps=state.logging_steps or 1)
        if self._source:  # An earlier `train()`.
            self._probe.close()
        if trainer.is_deepspeed_enabled:
            from torchtune_gradnorm.hf.zero import zero_gradients

            self._source = zero_gradients(trainer.deepspeed)
            self._source.install(self._inspect, self._measure_updates)
        else:
            self._source = PlainGradients(trainer, options)

        ranks, names = Ranks.of(None, args.device), parameter_names(trainer.model)
        parameters = self._source.parameters
        self._layout = Layout(
            [names[p] for p in parameters], self._source.sizes, options.grad_stats_by
        )
        self._inspector, self._updates = Inspector(options, ranks), UpdateMetrics(ranks)
        self._probe = GroupProbe(trainer.model, self._inspector)
        self._probe.paused = True  # Outside `training_step`.
        if options.log_noise_scale:
            self._probe.watch(parameters)
        facts = dataclasses.asdict(options) | {"clip_grad_norm": args.max_grad_norm or None}
        self._journal = Journal(ranks, Path(args.output_dir), facts)
        if saved := state.stateful_callbacks.get(_STATE_KEY):
            self._inspector.load_state_dict(saved)
            self._journal.resume(saved["run_id"])
        self._inspector.steps, self._outcome = state.global_step, None

    def training_step(
        self, original: Callable[..., Any], model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> Any:
        self._probe.paused = False
        if self._inspector.wants_groups:
            self._count(inputs, is_token_weighted=num_items_in_batch is not None)
        loss = original(model, inputs, num_items_in_batch)
        self._probe.paused = True
        if isinstance(self._source, PlainGradients) and self._trainer.accelerator.sync_gradients:
            self._source.enforce(self._inspect())  # They are now reduced, and not yet clipped.
        return loss

    def _count(self, inputs: Any, is_token_weighted: bool) -> None:
        trainer = self._trainer
        labels = (
            inputs.get("shift_labels", inputs.get("labels"))
            if isinstance(inputs, Mapping)
            else None
        )
        if not isinstance(labels, torch.Tensor):
            fix = "the batches have no labels, so we cannot tell what each weighs; turn it off."
            raise refusal("log_noise_scale", True, fix)
        shifts = "shift_labels" not in inputs and trainer._loss_shifts_labels
        tokens = int((labels[..., 1:] if shifts else labels).ne(-100).sum())
        # Without a token count the Trainer gives each micro-batch the same share of the loss.
        by_tokens = is_token_weighted and trainer.loss_is_scaled_for_ga is not False
        weight = tokens if by_tokens else trainer.args.per_device_train_batch_size
        # A padding-free batch is one row, in which each sample starts at position 0.
        starts = inputs.get("position_ids") if len(labels) == 1 else None
        samples = len(labels) if starts is None else int(starts.eq(0).sum())
        self._probe.add_micro_batch(weight, tokens, samples)

    @torch.no_grad()
    def _inspect(self) -> Outcome:
        assert self._source
        inspector, scale, sums = self._inspector, self._source.loss_scale(), None
        if inspector.wants_norm or isinstance(scale, torch.Tensor) or scale != 1:
            sums = local_sums(self._source.gradients(), detail=inspector.wants_detail)
            sums = unscaled(sums, scale)
        groups = self._probe.take() if inspector.wants_groups else None
        self._outcome = inspector.inspect(self._layout, sums, groups=groups, loss_scale=scale)
        self._is_published = False
        if self._outcome.error:
            self._publish()
        return self._outcome

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        if isinstance(self._source, PlainGradients):
            self._measure_updates()

    def _measure_updates(self) -> None:
        assert self._source and self._outcome
        outcome, options = self._outcome, self._inspector.options
        if (
            options.log_optimizer_metrics
            and options.measures_stats(outcome.step)
            and not outcome.skipped
        ):
            optimizer, weights, stepped = self._source.stepped_state()
            outcome.metrics |= self._updates.measure(self._layout, [optimizer], weights, stepped)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._outcome
        run = {"run_id": self._journal.run_id}
        state.stateful_callbacks[_STATE_KEY] = self._inspector.state_dict() | run
        outcome = self._outcome
        if args.logging_strategy == "steps":
            is_due = outcome.should_log
        else:  # Each log of the Trainer's restarts its mean loss, so ask for no more than we need.
            is_due = outcome.skipped or self._inspector.options.measures_stats(outcome.step)
        if is_due:
            control.should_log = True  # `log` publishes it, with the Trainer's loss.
        else:
            self._publish()

    def log(
        self, original: Callable[..., Any], logs: dict[str, Any], *args: Any, **rest: Any
    ) -> Any:
        if (outcome := self._outcome) and "loss" in logs:
            logs.update(outcome.metrics)
            theirs = {"loss": logs["loss"], "lr": logs.get("learning_rate")}
            self._store({key: value for key, value in theirs.items() if value is not None})
        elif outcome and "eval_loss" in logs:
            self._store_apart({"eval_loss": logs["eval_loss"]})
        return original(logs, *args, **rest)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._outcome:
            self._store({})  # A run may be shorter than `logging_steps`.

    def _store(self, theirs: dict[str, float]) -> None:
        """The Trainer's metrics with the latest step's, unless those are stored already."""
        assert self._outcome
        outcome, was_due = self._outcome, self._outcome.should_log
        outcome.should_log = True
        self._inspector.restart_largest()
        if self._is_published:
            self._store_apart(theirs if was_due else theirs | outcome.metrics)
        else:
            outcome.metrics = theirs | outcome.metrics
            self._publish()

    def _store_apart(self, metrics: dict[str, float]) -> None:
        step = self._inspector.steps
        self._journal.publish(Outcome(step=step, metrics=metrics, should_log=bool(metrics)))

    def _publish(self) -> None:
        if self._outcome and not self._is_published:
            self._is_published = True
            self._journal.publish(self._outcome)
