"""Collecting each sample's loss from a step's forward passes, with no collective or host sync."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtune_gradnorm.errors import one_line
from torchtune_gradnorm.records.samples import VISIT, DataFile, SampleStore

logger = logging.getLogger(__name__)


class _MicroBatch(NamedTuple):
    indices: Sequence[int]
    owners: Tensor
    losses: Tensor
    is_per_sample: bool


class SampleLosses:
    """Values start their way to the host in `add`, and have arrived after the step's own sync.

    Args:
        output_dir: Each rank writes its own file in there.
        rank: This one's place among the `ranks` that see different samples.
        files: Where the dataset's rows come from, if that is known.
    """

    def __init__(
        self, output_dir: Path, rank: int, ranks: int, files: Sequence[DataFile] = ()
    ) -> None:
        self._output_dir, self._rank, self._ranks, self._files = output_dir, rank, ranks, files
        self._micro_batches: list[_MicroBatch] = []
        self._stored: tuple[str, int] | None = None
        self._has_warned = False

    def add(
        self, indices: Sequence[int], owners: Tensor, losses: Tensor, *, is_per_sample: bool = False
    ) -> None:
        """One micro-batch.

        Args:
            indices: Its samples' indices in the dataset.
            owners: For each position, the place of its sample in `indices`, or -1 for no target.
            losses: One for each position, or with `is_per_sample` for each sample.
        """
        owners, losses = map(_to_host, (owners, losses.detach().float()))
        self._micro_batches.append(_MicroBatch(indices, owners, losses, is_per_sample))

    def store(self, run_id: str, step: int) -> None:
        """Call it after the step's host sync. A failed write costs a warning, never the run."""
        micro_batches, self._micro_batches = self._micro_batches, []
        if not micro_batches:
            return
        visits = np.concatenate(list(map(_visits, micro_batches)))
        visits["step"] = step
        store, stored, self._stored = (
            SampleStore.of_run(self._output_dir, run_id),
            self._stored,
            None,
        )
        try:
            if not stored or stored[0] != run_id or stored[1] >= step:
                store.begin(step, self._rank, self._ranks, self._files)
            store.append(self._rank, visits)
            self._stored = run_id, step
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    f"warning: the samples' losses of step {step} could not be stored "
                    f"({one_line(error)}). Training goes on without them until that is fixed."
                )


def _to_host(values: Tensor) -> Tensor:
    return values.flatten().to(torch.device("cpu"), non_blocking=values.is_cuda)


def _visits(batch: _MicroBatch) -> np.ndarray:
    owners, losses, count = batch.owners.numpy(), batch.losses.numpy(), len(batch.indices)
    is_target = owners >= 0
    owners = owners[is_target]
    visits = np.zeros(count, VISIT)
    visits["index"], visits["targets"] = batch.indices, np.bincount(owners, minlength=count)
    if batch.is_per_sample:
        visits["loss"], visits["max_loss"] = losses, np.nan
        return visits
    losses, largest = losses[is_target], np.full(count, -np.inf, np.float32)
    with np.errstate(invalid="ignore"):  # With no targets, a sample has no loss.
        np.maximum.at(largest, owners, losses)
        visits["loss"] = np.bincount(owners, losses, count) / visits["targets"]
    visits["max_loss"] = np.where(visits["targets"] > 0, largest, np.nan)
    return visits
