"""Running a model for the logits of some positions, without the work that those do not need."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchtune.modules import TransformerDecoder

from torchtune_gradnorm.training.data.batch import Batch
from torchtune_gradnorm.training.models.unpadded import unpadded_inputs

Logits = Tensor | list[Tensor]


def all_logits(model: Any, inputs: dict[str, Any], chunks: int) -> Logits:
    if hasattr(model, "set_num_output_chunks"):
        model.set_num_output_chunks(chunks)
    return model(**inputs)


def logits_at(model: nn.Module, batch: Batch, positions: Tensor, chunks: int) -> Logits:
    """Logits of shape (1, positions, vocabulary). The output layer sees those positions alone."""
    if inputs := unpadded_inputs(model, batch):
        positions = torch.searchsorted(batch.live_positions, positions)
    inputs, selected = inputs or batch.inputs, False

    def select_after_norm(_norm: nn.Module, _inputs: Any, hidden: Tensor) -> Tensor:
        nonlocal selected
        selected = not isinstance(hidden, DTensor)  # Sequence parallelism splits the positions.
        return _rows(hidden, positions) if selected else hidden

    decoder: Any = getattr(model, "decoder", model)
    if type(decoder).forward is TransformerDecoder.forward:
        with decoder.norm.register_forward_hook(select_after_norm):
            logits = all_logits(model, inputs, chunks)
    else:
        logits = all_logits(model, inputs, chunks)
    if selected:
        return logits
    picked = _rows(torch.cat(logits, dim=1) if isinstance(logits, list) else logits, positions)
    return list(picked.chunk(chunks, dim=1)) if chunks else picked


def _rows(hidden: Tensor, positions: Tensor) -> Tensor:
    return hidden.flatten(0, 1).index_select(0, positions)[None]
