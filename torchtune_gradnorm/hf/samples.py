"""The samples of a Trainer's step: their losses for the records, and their part in an incident."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtune_gradnorm.hf.sample_ids import Samples, take_samples
from torchtune_gradnorm.hf.token_losses import token_losses
from torchtune_gradnorm.monitor import GradMonitor
from torchtune_gradnorm.monitor.reduce.devices import numbers_to_device
from torchtune_gradnorm.monitor.sample_losses import SampleLosses
from torchtune_gradnorm.records.incident import Incident

_IGNORE_INDEX = -100


class StepSamples:
    def __init__(self, trainer: Any, monitor: GradMonitor) -> None:
        self._trainer, self._monitor = trainer, monitor
        self._indices: list[list[int]] = []  # This rank's, by micro-batch.
        self._losses = None
        self._has_said = False
        # Tensor-parallel ranks are neighbours, and see the same samples.
        self._tp_size, ranks = trainer.get_tp_size(), monitor.ranks
        if monitor.options.log_sample_losses and ranks.rank % self._tp_size == 0:
            folder = Path(trainer.args.output_dir).absolute()
            self._losses = SampleLosses(
                folder, ranks.rank // self._tp_size, ranks.size // self._tp_size
            )

    @contextlib.contextmanager
    def watching(self, model: nn.Module, inputs: Any) -> Iterator[None]:
        """Around one micro-batch. It takes our own key out of `inputs`."""
        with contextlib.ExitStack() as stack:
            if samples := take_samples(inputs):
                self._indices.append(samples.indices)
            targets = self._targets(inputs) if samples else None
            owners = None if samples is None or targets is None else _owners(samples, targets)
            if self._losses and samples and targets is not None and owners is not None:

                @torch.no_grad()
                def read(_model: nn.Module, _inputs: Any, output: Any) -> None:
                    stack.close()  # A replay, or a second pass, adds nothing.
                    losses = token_losses(output, targets) if isinstance(output, Mapping) else None
                    if losses is None:
                        self._say_none("the model's output has no logits, as with a fused loss")
                    elif self._losses:
                        self._losses.add(samples.indices, owners, losses)

                stack.enter_context(model.register_forward_hook(read))
            elif self._losses:
                self._say_none(
                    "its batches have no labels that match their samples"
                    if samples
                    else "its batches cannot be traced to dataset indices"
                )
            yield

    def explain(self, incident: Incident) -> Incident:
        """On all ranks: `incident` with its `samples`."""
        per_rank = self._monitor.ranks.all_gather_object(self._indices)[:: self._tp_size]
        return dataclasses.replace(incident, samples=per_rank if any(per_rank) else [])

    def end_step(self) -> None:
        self._indices = []
        if self._losses:
            self._losses.store(str(self._monitor.journal.run_id), self._monitor.steps_done)

    def _targets(self, inputs: Any) -> Tensor | None:
        """For each position, the label that its logits predict."""
        labels = inputs.get("shift_labels", inputs.get("labels"))
        layout = getattr(self._trainer.accelerator, "parallelism_config", None)
        is_split = layout and (layout.cp_enabled or layout.sp_enabled)
        if is_split or not isinstance(labels, Tensor):
            return None
        if labels.is_floating_point() or labels.ndim > 2:
            return None
        labels = labels.reshape(len(labels), -1)
        if "shift_labels" in inputs or not self._trainer._loss_shifts_labels:
            return labels
        return F.pad(labels[:, 1:], (0, 1), value=_IGNORE_INDEX)

    def _say_none(self, reason: str) -> None:
        if not self._has_said:
            self._has_said = True
            self._monitor.journal.warn(
                f"This Trainer's run stores no sample's loss, because {reason}. "
                "log_sample_losses=False hides this line."
            )


def _owners(samples: Samples, targets: Tensor) -> Tensor | None:
    """For each position the place of its sample, or -1 where it has no target."""
    (rows, length), device = targets.shape, targets.device
    if rows == len(samples.indices):
        owners = torch.arange(rows, device=device)[:, None].expand(rows, length)
    elif rows == 1 and 0 < sum(samples.lengths) <= length:  # Padding-free: one after the other.
        ends = numbers_to_device(samples.lengths, device, torch.int64).cumsum(0)[:-1]
        owners = torch.bucketize(torch.arange(length, device=device), ends, right=True)[None]
    else:
        return None
    return owners.masked_fill(targets == _IGNORE_INDEX, -1)
