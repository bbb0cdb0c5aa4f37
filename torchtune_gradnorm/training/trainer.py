"""The training step, which every recipe shares."""

import dataclasses
import functools
import itertools
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from torchtune_gradnorm.errors import GradnormError
from torchtune_gradnorm.monitor import GradMonitor, Mean, StepResult
from torchtune_gradnorm.monitor.names import clean_name, parameter_names
from torchtune_gradnorm.monitor.origin import OriginFinder
from torchtune_gradnorm.monitor.positions import Positions, declared_positions
from torchtune_gradnorm.monitor.reduce.means import add_into
from torchtune_gradnorm.monitor.sample_losses import SampleLosses
from torchtune_gradnorm.monitor.snapshots import buffers_kept
from torchtune_gradnorm.records.incident import Incident
from torchtune_gradnorm.training.data.batch import Batch
from torchtune_gradnorm.training.data.loader import Data
from torchtune_gradnorm.training.data.rows import data_files
from torchtune_gradnorm.training.optimizers import Optimizers
from torchtune_gradnorm.training.replay import Replayer
from torchtune_gradnorm.training.run import Run
from torchtune_gradnorm.training.sample_losses import collecting
from torchtune_gradnorm.training.validation import Objective, validate


class Trainer:
    """Trains `model` on `objective`. On a resumed run it starts from the checkpoint's state.

    Make it and call it on all ranks. From then on the run saves its state when that is due.

    Args:
        run: The recipe's run.
        model: What `load_model` or `load_lora_model` gives, or a `ModuleDict` of such models, each
            of which also logs its own norm.
        data: The datasets.
        objective: Gives a micro-batch's metrics as sums and weights. The one named `loss` is
            minimised, and its weight must be `batch.weight`. Each is logged as its mean over all
            ranks and micro-batches.
    """

    def __init__(self, run: Run, model: nn.Module, data: Data, objective: Objective) -> None:
        self._run, self._model, self._data, self._objective = run, model, data, objective
        self.steps_per_epoch, self.planned_steps = data.steps_per_epoch, data.planned_steps
        self.optimizers = Optimizers(run, model, data.planned_steps)
        self.monitor = GradMonitor(
            model,
            self.optimizers.all,
            optimizer_in_bwd=run.settings.optimizer_in_bwd,
            journal=run.journal,
            explain=self._explain,
            **dataclasses.asdict(run.settings.options),
        )
        self._replayer = Replayer(run, model, data, lambda batch: objective(batch)["loss"].total)
        cannot_replay = "optimizer_in_bwd" if run.settings.optimizer_in_bwd else None
        self._origins = OriginFinder(model, run.world.ranks, run.world.device, cannot_replay)
        weakref.finalize(self, self._origins.close)
        self._weights = _changing_weights(model)
        self._sample_losses, world = None, run.world
        if run.settings.options.log_sample_losses and world.ranks.rank % world.tp_size == 0:
            self._sample_losses = SampleLosses(
                run.settings.output_dir, world.dp_rank, world.dp_size, data_files(data.train)
            )
        self._step_samples: list[list[int]] = []  # This rank's, by micro-batch.
        self._step_weight = 0
        self._tokens_since_log, self._seconds_since_log = 0, 0.0
        run.begin(self, model)

    @property
    def steps_done(self) -> int:
        return self.monitor.steps_done

    def step(self, indices: Sequence[int]) -> StepResult:
        """`train_step` on the global batch of these dataset indices, as `Data.steps` gives them."""
        started = time.perf_counter()
        self._run.seed_step()  # For a dataset that augments at random.
        # The noise scale needs two micro-batches to compare.
        needs_two = self.monitor.wants_micro_batches and self._run.world.dp_size == 1
        micro_batches = self._data.micro_batches(indices, at_least_two=needs_two)
        self._seconds_since_log += time.perf_counter() - started
        return self.train_step(micro_batches)

    def train_step(self, micro_batches: Sequence[Batch]) -> StepResult:
        """One optimizer step. It makes two all-reduces of ours, and one host sync.

        Args:
            micro_batches: This rank's, from `Data.micro_batches` or `Data.collate`. Every rank
                must have equally many.

        Returns:
            The result, for `Run.log`.

        Raises:
            Interrupted: Before the step, after saving, if a rank has had a signal to stop.
        """
        run, world = self._run, self._run.world
        local_weight = sum(batch.weight for batch in micro_batches)
        local_tokens = sum(batch.tokens for batch in micro_batches)
        weight, tokens, *requests = world.all_reduce_counts(
            local_weight, local_tokens, *run.saver.requests()
        )
        run.saver.serve(requests)
        global_weight = weight // world.tp_size  # Tensor-parallel ranks count the same batch.

        started = time.perf_counter()
        run.seed_step()
        # Counting first lets each loss carry its final scale, so no pass over the gradients is
        # needed afterwards. FSDP averages the ranks' gradients, and `dp_size` undoes that.
        means = {"loss": Mean(0.0, 0.0)}
        for batch in micro_batches:
            with collecting(self._sample_losses, batch):
                if global_weight:
                    scale = world.dp_size / global_weight
                    passes = functools.partial(self._forward_backward, batch, scale)
                    self._origins.add_micro_batch(passes)
                    add_into(means, passes())

        self._step_samples = [list(batch.sample_ids) for batch in micro_batches]
        self._step_weight = global_weight
        run.progress.batches_done += 1
        validates = self._validation_is_due()
        done = run.progress.epoch * self.steps_per_epoch + run.progress.batches_done
        is_last = done == self.planned_steps
        try:
            result = self.monitor.apply(means, log=validates or is_last)
        except GradnormError:  # A guard has ended the run, and this step's rows may be why.
            self._store_sample_losses()
            raise
        assert result
        self._store_sample_losses()
        self._origins.clear()
        self.optimizers.zero_grad()
        self.optimizers.advance_schedule()
        self._tokens_since_log += tokens // world.tp_size
        self._seconds_since_log += time.perf_counter() - started
        validation = self.validate() if validates else {}
        if "val_loss" in validation:
            self.monitor.add_validation_loss(validation["val_loss"])
        return self._with_own_metrics(result, validation)

    def validate(self) -> dict[str, float]:
        """The objective's metrics, as `val_loss` and so on, over each validation sample once."""
        return validate(self._run, self._model, self._data, self._objective)

    def state_dict(self) -> dict[str, Any]:
        """All that a step changes. The tensors are this rank's live shards, not copies."""
        return {
            "model": self._weights,
            "optimizer": self.optimizers.state_dict(),
            "monitor": self.monitor.state_dict(),
            "replayer": self._replayer.budget.state_dict(),
            "origins": self._origins.budget.state_dict(),
            "progress": self._run.progress.state_dict(),
        }

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on, or go back, to `state`, between any two steps."""
        for name, weight in state["model"].items():
            if weight is not self._weights[name]:
                self._weights[name].copy_(weight)
        self.monitor.load_state_dict(state["monitor"])
        self._replayer.budget.load_state_dict(state["replayer"])
        self._origins.budget.load_state_dict(state.get("origins", {}))
        self._run.progress.load_state_dict(state["progress"])
        self.optimizers.load_state_dict(state["optimizer"], self.steps_done)
        self._tokens_since_log, self._seconds_since_log = 0, 0.0

    def _forward_backward(self, batch: Batch, scale: float) -> Mapping[str, Mean]:
        with declared_positions(functools.partial(_positions, batch)):
            metrics = self._objective(batch)
        self.monitor.add_micro_batch(batch.tokens, batch.samples, weight=batch.weight)
        loss = cast(Tensor, metrics["loss"].total) * scale
        self._origins.add_loss(loss)
        loss.backward()
        return metrics

    def _store_sample_losses(self) -> None:
        if self._sample_losses:
            self._sample_losses.store(str(self._run.journal.run_id), self.steps_done)

    def _ends_epoch(self) -> bool:
        return self._run.progress.batches_done == self.steps_per_epoch

    def _validation_is_due(self) -> bool:
        if self._data.validation is None:
            return False
        if interval := self._run.settings.run_val_every_n_steps:
            return (self.steps_done + 1) % interval == 0
        return self._ends_epoch()

    def _with_own_metrics(self, result: StepResult, validation: dict[str, float]) -> StepResult:
        if not result.should_log:
            return result
        rate = self._tokens_since_log / (self._seconds_since_log * self._run.world.size)
        self._tokens_since_log, self._seconds_since_log = 0, 0.0
        first = {"loss": result.metrics["loss"]} if "loss" in result.metrics else {}
        own = {"lr": self.optimizers.lr, "tokens_per_second_per_gpu": rate}
        metrics = first | own | result.metrics | validation
        if isinstance(self._model, nn.ModuleDict) and "grad_norm" in metrics:
            metrics |= {f"grad_norm/{key}": self.monitor.norm_of(key) or 0.0 for key in self._model}
        return dataclasses.replace(result, metrics=metrics)

    def _explain(self, incident: Incident) -> Incident:
        world = self._run.world
        per_rank = world.ranks.all_gather_object(self._step_samples)[:: world.tp_size]
        incident = self._origins.explain(dataclasses.replace(incident, samples=per_rank))
        if incident.origin and incident.origin["recurs"] is False:
            return incident  # The same samples have just given a sound gradient.
        # In the order of the global batch, whose micro-batches go to the ranks by turns.
        indices = list(itertools.chain(*itertools.chain(*zip(*per_rank, strict=True))))
        is_unapplied = (
            incident.action in ("skip", "raise") and not self._run.settings.optimizer_in_bwd
        )
        if indices and is_unapplied and not self._data.is_generated:
            with buffers_kept(self._model):
                return self._replayer.explain(incident, indices, self._step_weight)
        return incident


def _positions(batch: Batch) -> Positions:
    targets = batch.labels.new_zeros(batch.labels.numel(), dtype=torch.bool)
    targets = targets.index_fill_(0, batch.positions, True).view_as(batch.labels)
    return dataclasses.replace(
        Positions.of_targets(targets), unpadded=batch.live_positions, shared=batch.shared
    )


def _changing_weights(model: nn.Module) -> dict[str, Tensor]:
    """The trained parameters and the persistent buffers. Frozen ones come from the base weights."""
    weights = {name: p for p, name in parameter_names(model).items() if p.requires_grad}
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                weights[clean_name(name)] = buffer
    return weights
