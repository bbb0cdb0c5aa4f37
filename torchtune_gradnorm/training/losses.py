"""The config's losses as sums over a micro-batch, with logits made only where they are needed."""

import math
import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchtune import training
from torchtune.data import CROSS_ENTROPY_IGNORE_IDX
from torchtune.modules.loss import CEWithChunkedOutputLoss

from torchtune_gradnorm.monitor import Mean
from torchtune_gradnorm.parsing import refusal
from torchtune_gradnorm.training.data.batch import Batch
from torchtune_gradnorm.training.models.logits import Logits, all_logits, logits_at
from torchtune_gradnorm.training.run import Run
from torchtune_gradnorm.training.sample_losses import is_wanted, report

# Each chunk reads the whole output weight and makes a gradient of that size. So a chunk takes as
# many targets as the config's would take positions, or up to this many if that is more.
_LEAST_CHUNK_LIMIT = 256


class TokenLoss:
    """A loss of the config that is a mean over target tokens, such as `loss` or `kd_loss`."""

    def __init__(self, run: Run, key: str = "loss") -> None:
        self.key, self._module = key, run.build(key)
        self.ignore_index: int = self._module.ignore_index
        self.chunks: int = getattr(self._module, "num_output_chunks", 0)
        # Only these are known to look at nothing but the targets, in any arrangement.
        self.needs_targets_only = type(self._module).__module__.startswith(("torchtune.", "torch."))
        # A sharded output layer gathers its weight for each chunk, so ranks must agree on them.
        self.keeps_chunks = bool(run.settings.custom_sharded_layers and run.world.mesh)
        self._call, self._cross_entropy = self._module, _cross_entropy
        if run.settings.compile:
            self._call = training.compile_loss(self._module, verbose=False)
            backend = os.environ.get("TORCH_COMPILE_BACKEND", "inductor")  # As torchtune does.
            self._cross_entropy = torch.compile(_cross_entropy, backend=backend)

    def __call__(self, batch: Batch, logits: Logits, *rest: Logits) -> Mean:
        """Takes the arguments of the config's loss, after the batch."""
        labels: Any = rest[0] if len(rest) == 1 else None
        if _is_plain_cross_entropy(self._module):  # Then each token's loss costs nothing more.
            losses = self._token_losses(logits, labels)
            _report(batch, losses, labels, self.ignore_index)
            return Mean(losses.sum() * bool(batch.tokens), batch.tokens)
        if isinstance(labels, Tensor) and not labels.is_floating_point() and is_wanted(batch):
            with torch.no_grad():
                _report(batch, self._token_losses(logits, labels), labels, self.ignore_index)
        if self.chunks and self.needs_targets_only:
            self._module.num_output_chunks = len(logits)
        return Mean(self._call(logits, *rest) * batch.tokens, batch.tokens)

    def _token_losses(self, logits: Logits, labels: Tensor) -> Tensor:
        if isinstance(logits, Tensor):
            return self._cross_entropy(logits, labels, self.ignore_index)
        chunks = zip(logits, labels.split([chunk.shape[1] for chunk in logits], dim=1), strict=True)
        return torch.cat(
            [self._cross_entropy(*chunk, self.ignore_index) for chunk in chunks], dim=1
        )


def _report(batch: Batch, losses: Tensor, labels: Tensor, ignore_index: int) -> None:
    """`predict` gives all positions or the targets alone. Either way they keep their order."""
    if is_wanted(batch):
        targets_first = (labels == ignore_index).flatten().argsort(stable=True)
        report(batch, losses.detach().flatten()[targets_first[: batch.tokens]])


def _cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    flat = logits.flatten(0, -2).float(), labels.flatten()
    return F.cross_entropy(*flat, ignore_index=ignore_index, reduction="none").view_as(labels)


def _is_plain_cross_entropy(loss: Any) -> bool:
    if type(loss) is nn.CrossEntropyLoss:
        return loss.weight is None and not loss.label_smoothing and loss.reduction == "mean"
    return type(loss) is CEWithChunkedOutputLoss


def predict(model: nn.Module, batch: Batch, *losses: TokenLoss) -> tuple[Logits, Tensor]:
    """The logits and their labels, in the form that `losses` take: in chunks, or flat.

    With torchtune's or torch's losses there is one row for each target, and none for prompts or
    padding. With `batch.tokens` at 0 there is one dummy row, so that no loss divides by zero.
    """
    first = losses[0]
    for loss in losses[1:]:
        if loss.chunks != first.chunks:
            fix = f"give it the {first.chunks} chunks that {first.key} has."
            raise refusal(f"{loss.key}.num_output_chunks", loss.chunks, fix)
    positions, labels, chunks = batch.positions, batch.labels, first.chunks
    if not batch.tokens:
        positions, labels = positions.new_zeros(1), labels.clone()
        labels[0, 0] = 0

    if all(loss.needs_targets_only for loss in losses):
        if chunks and not first.keeps_chunks:
            chunks = math.ceil(len(positions) / max(labels.numel() / chunks, _LEAST_CHUNK_LIMIT))
        filler = (0, -len(positions) % max(chunks, 1))
        labels = F.pad(labels.flatten()[positions], filler, value=first.ignore_index)[None]
        logits = logits_at(model, batch, F.pad(positions, filler), chunks)
    else:
        logits = all_logits(model, batch.inputs, chunks)
    return (
        (logits, labels) if isinstance(logits, list) else (logits.flatten(0, 1), labels.flatten())
    )


class PreferenceLoss:
    """The config's DPO-style `loss`, with its metrics under their stock names."""

    def __init__(self, run: Run) -> None:
        self._loss = run.build("loss")

    @staticmethod
    def score(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each response's summed log-probabilities and summed mean logits, chosen ones first."""
        logits: Any = logits_at(model, batch, batch.positions, chunks=0)
        targets = batch.labels.flatten()[batch.positions]
        log_probs = -F.cross_entropy(logits[0], targets, reduction="none")

        def by_response(values: Tensor) -> Tensor:
            spread = values.new_zeros(batch.labels.numel()).index_copy(0, batch.positions, values)
            return spread.view_as(batch.labels).sum(dim=1)

        return by_response(log_probs), by_response(logits[0].detach().mean(dim=1))

    def __call__(self, model: nn.Module, batch: Batch, reference: Tensor) -> dict[str, Mean]:
        """`reference` is the first result of `score` for the reference model."""
        log_probs, logits = self.score(model, batch)
        losses, chosen, rejected = self._loss(*log_probs.chunk(2), *reference.chunk(2))
        report(batch, losses, is_per_sample=True)
        metrics = {
            "loss": Mean.of(losses),
            "rewards/chosen": Mean.of(chosen),
            "rewards/rejected": Mean.of(rejected),
            "rewards/accuracies": Mean.of(chosen > rejected),
            "rewards/margins": Mean.of(chosen - rejected),
        }
        lengths = (batch.labels != CROSS_ENTROPY_IGNORE_IDX).sum(dim=1)
        for half, side in enumerate(("chosen", "rejected")):
            metrics[f"log_probs/{side}"] = Mean.of(log_probs.chunk(2)[half])
            metrics[f"logits/{side}"] = Mean(
                logits.chunk(2)[half].sum(), lengths.chunk(2)[half].sum()
            )
        return metrics
