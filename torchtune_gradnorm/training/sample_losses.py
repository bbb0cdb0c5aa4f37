"""How the losses hand each sample's loss to the training step, with no word in a recipe."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from torchtune_gradnorm.monitor.sample_losses import SampleLosses
from torchtune_gradnorm.training.data.batch import Batch

_waiting: ContextVar[tuple[SampleLosses, Batch] | None] = ContextVar("samples", default=None)


@contextlib.contextmanager
def collecting(collector: SampleLosses | None, batch: Batch) -> Iterator[None]:
    """Around a training step's own passes. Validation and replays stay out."""
    if collector and not batch.weight:
        collector.add(batch.row_ids, batch.owners, torch.empty(0))
    token = _waiting.set(
        (collector, batch) if collector and batch.weight and batch.row_ids else None
    )
    try:
        yield
    finally:
        _waiting.reset(token)


def is_wanted(batch: Batch) -> bool:
    return bool((waiting := _waiting.get()) and waiting[1] is batch)


def report(batch: Batch, losses: Tensor, *, is_per_sample: bool = False) -> None:
    """`losses` has one for each target, or for each sample. A batch's first report counts."""
    if (waiting := _waiting.get()) and is_wanted(batch):
        waiting[0].add(batch.row_ids, batch.owners, losses, is_per_sample=is_per_sample)
        _waiting.set(None)
