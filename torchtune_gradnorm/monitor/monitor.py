"""`GradMonitor`: measure, guard, clip and step, in any PyTorch loop."""

import contextlib
import dataclasses
import functools
import math
import operator
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from torchtune_gradnorm.analysis import updates
from torchtune_gradnorm.errors import DivergenceError, GradnormError, SettingError
from torchtune_gradnorm.monitor.activations import ActivationStats
from torchtune_gradnorm.monitor.bursts import Bursts
from torchtune_gradnorm.monitor.experts import ExpertParts, Experts
from torchtune_gradnorm.monitor.gradient_metrics import GradientMetrics, layer_metrics
from torchtune_gradnorm.monitor.guards import Decision, Guards, most_responsible
from torchtune_gradnorm.monitor.health import Health
from torchtune_gradnorm.monitor.in_backward import InBackwardGradients
from torchtune_gradnorm.monitor.journal import Journal
from torchtune_gradnorm.monitor.micro_batch_hooks import MicroBatchNormHooks, unfit_for_noise_scale
from torchtune_gradnorm.monitor.names import Layers
from torchtune_gradnorm.monitor.noise_scale import GroupSums
from torchtune_gradnorm.monitor.options import Options
from torchtune_gradnorm.monitor.parameter_gradients import ParameterGradients
from torchtune_gradnorm.monitor.reduce.index import outside_ranks
from torchtune_gradnorm.monitor.reduce.means import Mean, Means, add_into
from torchtune_gradnorm.monitor.reduce.parameters import GroupRank
from torchtune_gradnorm.monitor.reduce.ranks import Ranks
from torchtune_gradnorm.monitor.reduce.stacks import expert_sums
from torchtune_gradnorm.monitor.reduce.step import GlobalStep, LocalStep, StepReducer
from torchtune_gradnorm.monitor.reduce.sums import SQUARES, float32_on_gpus, is_out_of_range
from torchtune_gradnorm.monitor.reduce.ties import Evidence
from torchtune_gradnorm.monitor.result import StepResult
from torchtune_gradnorm.monitor.rounding.hooks import could_round, round_stochastically
from torchtune_gradnorm.monitor.schedule import Schedule
from torchtune_gradnorm.monitor.source import GradientSource, OptimizerState
from torchtune_gradnorm.monitor.stages import Stages, as_module
from torchtune_gradnorm.monitor.updates.metrics import UpdateMetrics
from torchtune_gradnorm.monitor.wrappers import unwrapped
from torchtune_gradnorm.parsing import refusal
from torchtune_gradnorm.records.format import FORMAT, check_format
from torchtune_gradnorm.records.incident import Incident
from torchtune_gradnorm.records.verdict import Verdict

if TYPE_CHECKING:
    from torch.distributed.pipelining import PipelineStage


class GradMonitor:
    """Takes the place of `optimizer.step()`, and returns the step's global metrics.

        monitor = GradMonitor(model, optimizer, clip_grad_norm=1.0, log_layer_norms=True)
        loss.backward()
        metrics = monitor.step()
        optimizer.zero_grad()

    Make it and call it on every rank, after the model is wrapped or sharded. It watches the
    trainable parameters that the optimizer holds, and follows them as they change.

    Args:
        model: Gives the parameters their names. In a pipeline, this rank's stage or a list of its
            stages, as modules or as `PipelineStage`s.
        optimizer: One optimizer, or several that step together.
        scaler: With one, `step()` takes the place of `scaler.step(optimizer)`.
        output_dir: Where to write the records that `gradnorm report` reads.
        process_group: All ranks that train this model. The default group, or DDP's, by default.
        pipeline_group: The ranks that hold the model's pipeline stages.
        expert_group: The ranks over which `experts` differ.
        experts: Modules or parameters that are other experts on each rank of `expert_group`.
        optimizer_in_bwd: Your hooks step the optimizers during backward, so `step()` only reports.
        source: For integrations: where the gradients are, if not in `parameter.grad`.
        journal: For integrations: in place of `output_dir`, a journal that they write to as well.
        explain: For integrations: adds to an incident before it is stored. Called on all ranks.
        options: The monitor's keys in docs/keys.md, such as `clip_grad_norm`.

    Attributes:
        result: The latest finished step.

    Raises:
        SettingError: On all ranks, for an option or a layout that cannot give exact values.
    """

    def __init__(
        self,
        model: "nn.Module | PipelineStage | Sequence[nn.Module | PipelineStage]",
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        scaler: torch.amp.GradScaler | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        process_group: dist.ProcessGroup | None = None,
        pipeline_group: dist.ProcessGroup | None = None,
        expert_group: dist.ProcessGroup | None = None,
        experts: ExpertParts | None = None,
        optimizer_in_bwd: bool = False,
        source: GradientSource | None = None,
        journal: Journal | None = None,
        explain: Callable[[Incident], Incident] | None = None,
        **options: Any,
    ) -> None:
        if source and source.max_norm:
            options.setdefault("clip_grad_norm", source.max_norm)
        self.options = Options.from_keywords(options)
        self._schedule, self._explain = Schedule(self.options), explain
        if not journal:
            self.options.refuse_rollback()
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        # A framework that runs its own pipeline knows its ties, and scales in plain sight.
        self._finds_ties = not (source and source.pipeline_group)
        pipeline_group = pipeline_group or (source.pipeline_group if source else None)
        pipeline, declared = GroupRank.of(pipeline_group), Experts(experts, expert_group)
        model = as_module(model, pipeline)
        is_pipelined = pipeline.size > 1 or isinstance(model, Stages)
        if is_pipelined and self.options.log_activations:
            raise refusal("log_activations", True, "it cannot span pipeline stages; turn it off.")
        if experts is not None and (source or optimizer_in_bwd):
            raise SettingError(
                "experts cannot go with optimizer_in_bwd or a source: hold them as DTensors."
            )
        if optimizer_in_bwd:
            if scaler and scaler.is_enabled():
                fix = (
                    "it would step on gradients that the scaler has not checked; use bf16 or fp32."
                )
                raise refusal("optimizer_in_bwd", True, fix)
            source = InBackwardGradients(model, optimizers, self._schedule)
            weakref.finalize(self, source.close)
        self._source = source or ParameterGradients(model, optimizers, scaler, experts=declared)

        if isinstance(model, nn.parallel.DistributedDataParallel) and not pipeline_group:
            process_group = process_group or model.process_group
        self.ranks = Ranks.of(process_group, self._source.device)
        _refuse_unlike_ranks(self.options, self.ranks, pipeline)
        parameters = self._source.parameters
        unfit = outside_ranks(self.ranks, pipeline_group, expert_group)
        if self.options.log_noise_scale:
            unfit = unfit or unfit_for_noise_scale(parameters)
        self._reducer = StepReducer(self.ranks, pipeline.rank, parameters, unfit)
        self.journal = journal or Journal(self.ranks, output_dir, dataclasses.asdict(self.options))
        if self.options.update_rounding == "stochastic":
            self._round_stochastically(optimizers)

        self._guards = Guards(self.options, cannot_skip=self._source.cannot_skip)
        self._gradient_metrics = GradientMetrics(self.options)
        self._update_metrics = UpdateMetrics(
            self.ranks, is_logged=self.options.log_optimizer_metrics
        )
        self._bursts = Bursts()
        self.health = Health(self.options.on_divergence, self.journal)
        self._hooks = MicroBatchNormHooks(
            model,
            self._schedule,
            self._source,
            self.ranks.size,
            pipeline,
            has_schedule=is_pipelined and self._finds_ties,
        )
        self._activations = ActivationStats(model, self._schedule, self.ranks)
        self._follow_parameters()
        self._means: dict[str, Mean] = {}
        self._squares: torch.Tensor | None = None  # Of each parameter's latest gradient.
        self._pending: StepResult | None = None  # From `before_step` to `after_step`.
        self.result = StepResult(step=0)
        # Hooks that outlived the monitor would collect for a step that never comes.
        weakref.finalize(self, self._hooks.close)
        weakref.finalize(self, self._activations.close)
        weakref.finalize(self, self.journal.abandon)

    @property
    def metrics(self) -> dict[str, float]:
        """The latest finished step's."""
        return self.result.metrics

    @property
    def verdict(self) -> Verdict:
        """Whether the run is healthy so far, and if not, why."""
        return self.health.verdict

    @property
    def steps_done(self) -> int:
        """Skipped steps count. Only a step or `load_state_dict` changes it."""
        return self._schedule.steps_done

    @property
    def wants_micro_batches(self) -> bool:
        """Whether the coming step measures the noise scale, and so needs `add_micro_batch`."""
        return self._schedule.wants_noise_scale

    def step(self, means: Means | None = None) -> dict[str, float]:
        """`before_step`, `optimizer.step()` and `after_step`. You zero the gradients afterwards.

        Fused Adam clips inside its own pass here, which is quicker than the three calls.
        """
        if result := self.apply(means):
            self.journal.record(result)
        return result.metrics if result else {}

    @torch.compiler.disable
    def before_step(self, means: Means | None = None) -> bool:
        """Measure, guard and clip the gradients. One all-reduce and one host sync.

        Args:
            means: Metrics to average over the ranks, at no further collective. Each is a `Mean`,
                or a number or scalar tensor, which has the weight 1. If the one named `loss` has
                no weight on any rank, the step is skipped.

        Returns:
            Whether to call `optimizer.step()`. Call `after_step` in either case.

        Raises:
            NonFiniteGradientError: On all ranks, when a guard ends the run.
            SettingError: On all ranks, if the gradients have no true global norm.
        """
        if not (decision := self._decide(means)):
            return True  # The wrapped optimizer's step does nothing.
        if decision.factor != 1:
            assert self._pending and self._pending.norm
            self._source.clip(decision.factor, self._pending.norm)
        return not decision.skipped

    @torch.compiler.disable
    def after_step(self) -> dict[str, float]:
        """Finish and store the step. Call it before the gradients are zeroed.

        Optimizer metrics cost one all-reduce and one host sync here. The verdict takes them on
        steps 4, 8, 16 and so on, and where the loss jumps, unless `on_divergence` is `ignore`.

        Returns:
            The step's metrics, the same on every rank. They are empty while Accelerate accumulates.

        Raises:
            DivergenceError: On all ranks, under `on_divergence="stop"`.
        """
        if not self._pending:
            if self._source.is_accumulating():
                return {}
            raise SettingError("after_step() has no step to finish: call before_step() first.")
        self.journal.record(self._finish())
        return self.metrics

    @torch.compiler.disable
    def apply(self, means: Means | None = None, *, log: bool = False) -> StepResult | None:
        """`step()` for integrations that add to the result, and give it to `journal.record`.

        `log` makes the step due for logging. The result is None while Accelerate accumulates.
        """
        if not isinstance(self._source, ParameterGradients):
            raise SettingError("This source's framework steps: use before_step() and after_step().")
        if not (decision := self._decide(means, log=log)):
            return None
        if not decision.skipped:
            self._source.step(decision.factor)
        return self._finish()

    def add_micro_batch(
        self, tokens: float, samples: float | None = None, *, weight: float | None = None
    ) -> None:
        """For `log_noise_scale`: call it once for each backward pass. No host sync for numbers.

        In a pipeline, call it once for each micro-batch, on all stages or on the last alone.

        Args:
            tokens: The micro-batch's count of targets.
            samples: Its count of samples. By default each target is one.
            weight: What its share of the step's loss is in proportion to. By default `tokens`.
        """
        self._hooks.add_micro_batch(
            float(tokens if weight is None else weight),
            float(tokens),
            float(tokens if samples is None else samples),
        )

    @contextlib.contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        """For backward passes that are no part of a training step."""
        before, self._schedule.is_paused = self._schedule.is_paused, is_paused
        try:
            yield
        finally:
            self._schedule.is_paused = before

    def add_validation_loss(self, loss: float) -> None:
        """Let the verdict use the latest step's global validation loss. Call it on all ranks."""
        self.health.add_validation_loss(self.steps_done, loss)

    def norm_of(self, module: str) -> float | None:
        """The latest step's gradient norm in the submodule of that name, if it was measured."""
        if self._squares is None:
            return None
        rows = [row for row, name in enumerate(self._index.names) if name.startswith(f"{module}.")]
        return math.sqrt(self._squares[rows].sum())

    def log_latest(self) -> None:
        """Store the latest step although it was not due, as a framework has logged it."""
        self._gradient_metrics.mark_logged()
        self.journal.record_latest()

    def state_dict(self) -> dict[str, Any]:
        """Counts, the spike baseline and the noise scale's averages.

        Returns:
            Plain Python values, the same on every rank.
        """
        own = {"format": FORMAT, "run_id": self.journal.run_id, "steps": self.steps_done}
        return functools.reduce(operator.or_, (part.state_dict() for part in self._stateful()), own)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on, or go back, to `state`. Call it on all ranks. Its run's records are continued."""
        check_format(state, "The monitor's state")
        self._schedule.steps_done = state["steps"]
        for part in self._stateful():
            part.load_state_dict(state)
        self._hooks.clear()
        self._index.ties.forget()
        self._activations.clear()
        self._means, self._pending, self.result = {}, None, StepResult(step=state["steps"])
        self.journal.resume(state["run_id"], state["steps"])

    def __reduce__(self) -> NoReturn:
        raise SettingError(
            "A GradMonitor cannot be copied or pickled, as its hooks stay with the original: make "
            "a new one, and give it this one's state_dict()."
        )

    def _stateful(self) -> list[Any]:
        return [self._guards, self._gradient_metrics, self._bursts, self.health]

    def _round_stochastically(self, optimizers: Sequence[Optimizer]) -> None:
        if not isinstance(self._source, ParameterGradients):
            fix = "this framework steps on its own copy of the weights; use nearest."
            raise refusal("update_rounding", "stochastic", fix)
        if not round_stochastically(list(map(unwrapped, optimizers))):
            self.journal.warn("update_rounding=stochastic changes nothing: no weight is bf16.")

    def _follow_parameters(self) -> None:
        self._index = self._reducer.index
        self._layers = Layers(self._index.names, self.options.grad_stats_by)
        if self.options.log_noise_scale:
            self._hooks.follow_parameters()

    @torch.no_grad()
    def _decide(self, means: Means | None, *, log: bool = False) -> Decision | None:
        """Judge the step, and leave its result pending. None if the gradients are not complete."""
        if self._pending:
            raise SettingError(
                "The last step is not finished: call after_step() after each before_step()."
            )
        add_into(self._means, means or {})
        if self._source.is_accumulating():
            return None
        with self._ending_on_error():
            reduced = self._reduce()
            activations = self._activations.take() if self._schedule.wants_activations else {}
            self._schedule.steps_done += 1
            decision = self._judge(reduced, activations, log=log)
            self._guards.raise_if_stuck(decision, self.steps_done)
        if decision.skipped:
            if self._pending and not math.isfinite(self._pending.norm or 0):
                self._source.note_overflow()
            self._source.skip()
        return decision

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """Our errors come on all ranks at once. Their cause is stored before any rank leaves."""
        try:
            yield
        except GradnormError as error:
            if self._pending:
                self.journal.record(self._completed())
            self.journal.end_by(error)
            self.ranks.barrier()  # The launcher kills all ranks as soon as one of them exits.
            raise

    def _reduce(self) -> GlobalStep:
        on_gpu = self.ranks.device.type == "cuda"
        reduced = self._reducer.reduce(local := self._measure(on_gpu))
        if on_gpu and reduced.sums is not None and is_out_of_range(reduced.sums[:, SQUARES]):
            sums = self._source.local_sums(self._schedule.wants_layer_norms)
            return self._reducer.reduce(dataclasses.replace(local, sums=sums))
        return reduced

    def _measure(self, in_float32: bool) -> LocalStep:
        schedule, source, unfit = self._schedule, self._source, None
        try:
            source.refresh(sizes=self.options.measures_stats(self.steps_done + 1))
        except SettingError as error:
            unfit = str(error)
        scale = source.loss_scale()
        sums = by_expert = noise_sums = None
        if schedule.wants_norm or scale is not None:
            with float32_on_gpus() if in_float32 else contextlib.nullcontext():
                sums = source.local_sums(schedule.wants_layer_norms)
        if schedule.wants_layer_norms and any(p.stack for p in source.parameters):
            by_expert = expert_sums(source.parameters, source.gradients())
        if schedule.wants_noise_scale:
            noise_sums, unfit_for_noise = self._hooks.take()
            unfit = unfit or unfit_for_noise
        means, self._means = self._means, {}
        return LocalStep(
            step=self.steps_done + 1,
            parameters=source.parameters,
            means=means,
            loss_scale=1.0 if scale is None else scale,
            sums=sums,
            expert_sums=by_expert,
            noise_sums=noise_sums,
            evidence=self._evidence if self._finds_ties else None,
            refusal=unfit,
        )

    def _evidence(self) -> Evidence:
        return Evidence([p.tensor for p in self._source.parameters], self._source.gradients())

    def _group_sums(self, reduced: GlobalStep) -> GroupSums | None:
        if reduced.noise_sums is None:
            return None
        for later, first in self._index.ties.copies.items():
            fix = (
                f"{self._index.names[first]} and {self._index.names[later]} are tied across "
                "stages, so no rank sees one micro-batch's gradient of them; untie them, put both "
                "on one rank as one parameter, or turn it off."
            )
            raise refusal("log_noise_scale", True, fix)
        return self._hooks.group_sums(reduced.noise_sums, reduced.loss_scale)

    def _judge(self, reduced: GlobalStep, activations: dict[str, float], *, log: bool) -> Decision:
        if parameters_changed := self._reducer.index is not self._index:
            self._follow_parameters()
        step, index = self.steps_done, self._index
        metrics = {name: mean for name, mean in reduced.means.items() if mean is not None}
        has_targets = "loss" in metrics or "loss" not in reduced.means
        squares = self._squares = reduced.shares if has_targets else None
        norm = None if squares is None else math.sqrt(squares.sum())
        decision = self._guards.decide(norm, has_targets=has_targets, loss_scale=reduced.loss_scale)
        if not has_targets:
            self.journal.warn(
                f"Step {step} has no targets. The step was skipped. "
                "Its answers are empty, or max_seq_len cuts them off."
            )

        samples = incident = None
        if squares is not None and norm is not None:
            # Parameters that are new in this step had no hooks during its backward passes.
            is_sound = not (decision.skipped or parameters_changed) and math.isfinite(norm)
            if is_sound and (noise_sums := self._group_sums(reduced)):
                metrics |= self._gradient_metrics.of_noise(noise_sums, norm)
                samples = noise_sums.samples
            metrics |= self._gradient_metrics.of_norm(norm, decision)
            if reduced.maxima is not None:
                metrics["l2_norm/grad/global"] = norm
                metrics |= layer_metrics(reduced, index, self._layers)
            if decision.kind and decision.action:
                by_name = Layers(index.names, "parameter")
                incident = Incident(
                    step=step,
                    kind=decision.kind,
                    action=decision.action,
                    norm=norm if math.isfinite(norm) else None,
                    baseline=decision.baseline,
                    parameters=most_responsible(by_name.series, by_name.pooled(squares)),
                )
        if incident and self._explain:
            with self.paused(), torch.enable_grad():
                incident = self._explain(incident)
        elif not (incident or decision.skipped or math.isfinite(metrics.get("loss", 0))):
            incident = Incident(
                step=step,
                kind="loss",
                action="warn",
                norm=norm if norm and math.isfinite(norm) else None,
                baseline=None,
                parameters={},
            )
        metrics |= activations
        metrics["skipped_steps"] = self._guards.skipped_steps
        self._pending = StepResult(
            step=step,
            metrics=metrics,
            norm=norm,
            samples=samples,
            skipped=decision.skipped,
            should_log=log or decision.skipped or self.options.logs(step),
            incident=incident if incident and self._bursts.is_news(incident) else None,
        )
        return decision

    def _finish(self) -> StepResult:
        with self._ending_on_error():
            result = self._completed()
            if self.options.on_divergence == "stop" and self.health.judge.has_diverged:
                self.journal.record(result)
                raise DivergenceError(f"on_divergence=stop: the run has {self.verdict.describe()}")
        return result

    def _completed(self) -> StepResult:
        """The pending result with its optimizer metrics. The verdict has then seen it."""
        result, self._pending = self._pending, None
        assert result
        state = functools.cache(self._source.optimizer_state)
        measure = functools.cache(
            lambda: self._update_metrics.measure(state(), self._index, self._layers)
        )
        is_due = self.options.log_optimizer_metrics and self.options.measures_stats(result.step)
        if is_due and not result.skipped:
            result = dataclasses.replace(result, metrics=result.metrics | measure())
        self.health.add_step(result, lambda: _update_summary(measure(), state()))
        if result.should_log:
            self._gradient_metrics.mark_logged()
        self.result = result
        return result


def _update_summary(metrics: Mapping[str, float], state: OptimizerState) -> dict[str, Any]:
    # During a warm-up, lost updates say nothing about the rest of the run.
    can_round = state.is_near_peak_lr and any(map(could_round, state.optimizers))
    return updates.summary(metrics, state.peak_lr) | {"can_round": can_round}


def _refuse_unlike_ranks(options: Options, ranks: Ranks, pipeline: GroupRank) -> None:
    own = dataclasses.asdict(options) | {"pipeline_group": f"{pipeline.size} ranks"}
    first, *others = ranks.all_gather_object(own)
    for rank, theirs in enumerate(others, start=1):
        for key in (key for key in first if first[key] != theirs[key]):
            fix = f"rank {rank} has {theirs[key]!r}; give all ranks the same options."
            raise refusal(key, first[key], fix)
