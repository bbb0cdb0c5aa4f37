"""`GradMonitor`: measure, guard, clip and step, in any PyTorch loop."""

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from torchtune_gradnorm.core.group_probe import GroupProbe
from torchtune_gradnorm.core.in_backward import CANNOT_SKIP, InBackward
from torchtune_gradnorm.core.inspector import Inspector, Outcome
from torchtune_gradnorm.core.journal import Journal
from torchtune_gradnorm.core.layout import Layout, parameter_names
from torchtune_gradnorm.core.means import Mean
from torchtune_gradnorm.core.options import Options
from torchtune_gradnorm.core.ranks import Ranks, sent
from torchtune_gradnorm.core.shards import local_values, scale_
from torchtune_gradnorm.core.sums import local_sums
from torchtune_gradnorm.core.updates import UpdateMetrics
from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.parsing import refusal


class GradMonitor:
    """Takes the place of `optimizer.step()`, and returns the step's global metrics.

        monitor = GradMonitor(model, optimizer, clip_grad_norm=1.0, log_layer_norms=True)
        loss.backward()
        metrics = monitor.step()
        optimizer.zero_grad()

    Make it on every rank, after the model is wrapped or sharded. It watches the trainable
    parameters that the optimizer holds.

    Args:
        model: Gives the parameters their names.
        optimizer: One optimizer, or several that step together.
        scaler: With one, `step()` takes the place of `scaler.step(optimizer)`.
        output_dir: Where to write the records that `gradnorm report` reads.
        process_group: The ranks that train this model. All of them, or DDP's, by default.
        optimizer_in_bwd: Your hooks step the optimizers during backward, so `step()` only reports.
        options: The config keys of docs/keys.md, such as `clip_grad_norm`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        scaler: torch.amp.GradScaler | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        process_group: dist.ProcessGroup | None = None,
        optimizer_in_bwd: bool = False,
        **options: Any,
    ) -> None:
        self.options = Options.from_keywords(options)
        self._model = model
        self._optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        self._scaler = scaler if scaler and scaler.is_enabled() else None
        if self._scaler and optimizer_in_bwd:
            fix = "it would step on gradients that the scaler has not checked; use bf16 or fp32."
            raise refusal("optimizer_in_bwd", True, fix)
        if isinstance(model, nn.parallel.DistributedDataParallel):
            process_group = process_group or model.process_group
        self.ranks = Ranks.of(
            process_group, self._optimizers[0].param_groups[0]["params"][0].device
        )

        self.inspector = Inspector(
            self.options, self.ranks, cannot_skip=CANNOT_SKIP if optimizer_in_bwd else None
        )
        self._in_backward = (
            InBackward(self._optimizers, self.inspector) if optimizer_in_bwd else None
        )
        self._journal = Journal(
            self.ranks, Path(output_dir) if output_dir else None, dataclasses.asdict(self.options)
        )
        self._updates = UpdateMetrics(self.ranks, in_backward=optimizer_in_bwd)
        self._probe = GroupProbe(model, self.inspector)
        # Hooks that outlived the monitor would collect for a step that never comes.
        weakref.finalize(self, self._probe.close)
        if self._in_backward:
            weakref.finalize(self, self._in_backward.close)
        self._parameters: list[Tensor] = []
        self._layout = Layout([], [], self.options.grad_stats_by)
        self._follow_parameters()

    def step(self, means: Mapping[str, Mean] | None = None) -> dict[str, float]:
        """Measure, guard, clip and step. The gradients are yours to zero afterwards.

        `means` come back as global averages, and must have the same keys on every rank. If there
        is one named `loss` and it has no weight on any rank, the step is skipped. The host waits
        for the device here: once, and once more for optimizer metrics.
        """
        outcome = self.apply(means)
        self._journal.publish(outcome)
        return outcome.metrics

    def add_micro_batch(
        self, tokens: float, samples: float | None = None, *, weight: float | None = None
    ) -> None:
        """For `log_noise_scale`: call it once for each backward pass.

        The micro-batch's share of the step's loss must be in proportion to `weight`, which is its
        count of target `tokens` unless given. Without `samples`, each token counts as one.
        """
        self._probe.add_micro_batch(
            float(tokens if weight is None else weight),
            float(tokens),
            float(tokens if samples is None else samples),
        )

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For backward passes that are no part of a training step."""
        self._probe.paused = True
        try:
            yield
        finally:
            self._probe.paused = False

    @torch.no_grad()
    def apply(self, means: Mapping[str, Mean] | None = None) -> Outcome:
        """`step()` without the logging, and with its error returned instead of raised."""
        self._follow_parameters()
        if self._is_of_another_model and all(p.grad is None for p in self._parameters):
            raise SettingError(
                "The optimizer holds none of the model's parameters, and has no gradients: "
                "make it after the model is wrapped or sharded."
            )
        loss_scale: Tensor | float = 1.0
        if self._scaler:
            for optimizer in self._optimizers:
                self._scaler.unscale_(optimizer)
            loss_scale = self._scaler.scale(torch.ones((), device=self._parameters[0].device))

        outcome = self.inspector.inspect(
            self._layout,
            self._local_sums() if self.inspector.wants_norm or self._scaler else None,
            groups=self._probe.take() if self.inspector.wants_groups else None,
            means=means,
            loss_scale=loss_scale,
        )
        stepped_early = self._in_backward.take_stepped() if self._in_backward else ()
        if outcome.skipped:
            return outcome
        if not self._in_backward:
            for optimizer in self._optimizers:
                _step_scaled(optimizer, outcome.factor)
        if self.options.log_optimizer_metrics and self.options.measures_stats(outcome.step):
            stepped = [p.grad is not None or id(p) in stepped_early for p in self._parameters]
            outcome.metrics |= self._updates.measure(
                self._layout, self._optimizers, self._parameters, stepped
            )
        return outcome

    def state_dict(self) -> dict[str, Any]:
        """Counts, the spike baseline and the noise scale's averages, as plain Python values."""
        return self.inspector.state_dict() | {"run_id": self._journal.run_id}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.inspector.load_state_dict(state)
        self._journal.resume(state["run_id"])

    def _follow_parameters(self) -> None:
        """Keep up with parameters that are unfrozen or added as training goes on."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        parameters = [p for group in groups for p in group["params"] if p.requires_grad]
        identities = list(map(id, parameters))
        if self._parameters and identities == self._identities:
            return
        self._identities: list[int] = identities
        names = parameter_names(self._model)
        self._is_of_another_model: bool = not (self._in_backward or names.keys() & parameters)
        for parameter in parameters:
            names.setdefault(parameter, f"outside_model.{len(names)}")
        trained = set(parameters)
        self._parameters = [parameter for parameter in names if parameter in trained]
        self._layout = Layout(
            [names[parameter] for parameter in self._parameters],
            [parameter.numel() for parameter in self._parameters],
            self.options.grad_stats_by,
        )
        if self.options.log_noise_scale:
            self._probe.watch(self._parameters)

    def _local_sums(self) -> Tensor:
        if self._in_backward:
            return self._in_backward.local_sums(self._parameters)
        gradients = [parameter.grad for parameter in self._parameters]
        shards = [None if gradient is None else local_values(gradient) for gradient in gradients]
        return local_sums(shards, detail=self.inspector.wants_detail)


def _step_scaled(optimizer: Any, factor: float) -> None:
    """Step on the gradients times `factor`, inside the optimizer's own pass where it can."""
    groups = optimizer.param_groups
    if factor == 1:
        optimizer.step()
    elif (
        type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        and all(group["fused"] for group in groups)
        and factor > torch.finfo(torch.float32).tiny
    ):
        optimizer.grad_scale = sent(1 / factor, groups[0]["params"][0].device, torch.float32)
        try:
            optimizer.step()
        finally:
            del optimizer.grad_scale
    else:
        scale_([p.grad for group in groups for p in group["params"] if p.grad is not None], factor)
        optimizer.step()
