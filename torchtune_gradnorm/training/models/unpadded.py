"""Running a decoder on a micro-batch's real tokens, with padding in the attention kernel alone.

All else in a layer treats each position by itself, so the tokens go through as sequences of
length one. Their layout travels as the `mask`, and so reaches a checkpointed layer's second run.
Tokens that all rows begin with go through once, since causal attention gives them equal values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torchtune.modules import (
    FeedForward,
    MultiHeadAttention,
    TransformerDecoder,
    TransformerSelfAttentionLayer,
)

from torchtune_gradnorm.training.data.batch import Batch

_LEAST_PADDING = 0.1  # Below this share, moving the tokens costs about what it saves.
_KNOWN_PACKAGES = ("torch.", "torchtune.", "torchao.")


@dataclass(frozen=True)
class _Padding:
    places: Tensor  # Of each token, in the flattened batch.
    rows: int
    length: int
    shared: int

    def padded(self, heads: Tensor) -> Tensor:
        """From (tokens, heads, 1, width) to (rows, heads, length, width)."""
        heads = heads.squeeze(2)
        flat = heads.new_zeros(self.rows * self.length, *heads.shape[1:])
        flat[self.places] = heads
        by_row = flat.unflatten(0, (self.rows, self.length))
        if self.shared:
            by_row[1:, : self.shared] = heads[: self.shared]
        return by_row.transpose(1, 2)

    def unpadded(self, heads: Tensor) -> Tensor:
        return heads.transpose(1, 2).flatten(0, 1).index_select(0, self.places).unsqueeze(2)


@dataclass(frozen=True)
class _Attention:
    kernel: Callable[..., Tensor]

    def __call__(self, *qkv: Tensor, mask: Any, dropout_p: float, is_causal: bool) -> Tensor:
        if not isinstance(mask, _Padding):
            return self.kernel(*qkv, mask, dropout_p, is_causal)
        return mask.unpadded(self.kernel(*map(mask.padded, qkv), None, dropout_p, True))


def allow_unpadded(model: Any) -> None:
    """Prepare a plain causal decoder for `unpadded_inputs`. Other models stay as they are."""
    if _mixes_positions_in_attention_alone(model):
        for layer in model.layers:
            layer.attn._attention_call = _Attention(layer.attn._attention_call)
        model.takes_unpadded = True


def _mixes_positions_in_attention_alone(model: Any) -> bool:
    return (
        type(model) is TransformerDecoder
        and all(type(part).__module__.startswith(_KNOWN_PACKAGES) for part in model.modules())
        and isinstance(model.tok_embeddings, nn.Embedding)
        and all(
            type(layer) is TransformerSelfAttentionLayer
            and type(layer.mlp) is FeedForward
            and type(layer.attn) is MultiHeadAttention
            and layer.attn.is_causal
            for layer in model.layers
        )
    )


def unpadded_inputs(model: nn.Module, batch: Batch) -> dict[str, Any] | None:
    """Inputs that hold `batch.live_positions` alone, if that is possible and worth it.

    Under causal attention no target sees the others, so no loss and no gradient changes.
    """
    live, (rows, length) = batch.live_positions, batch.labels.shape
    if not (
        getattr(model, "takes_unpadded", False)
        and batch.inputs.keys() == {"tokens"}
        and len(live) <= (1 - _LEAST_PADDING) * rows * length
        and length <= getattr(model, "max_seq_len", 0)  # Beyond it the model has its own error.
    ):
        return None
    return {
        "tokens": batch.inputs["tokens"].flatten()[live, None],
        "input_pos": (live % length)[:, None],
        "mask": _Padding(live, rows, length, batch.shared),
    }
