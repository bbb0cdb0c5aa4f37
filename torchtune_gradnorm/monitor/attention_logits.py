"""The largest attention logit, from the arguments of `scaled_dot_product_attention`."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

QUERY_STRIDE = 16  # The first 16 queries of a row are sampled, and then every 16th.
_MOST_LOGITS = 1 << 22  # Held at once, unless one query position has more.
_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")


class AttentionCalls(TorchFunctionMode):
    """Shows each call's arguments to `see`. No hook could: they are made inside a module."""

    def __init__(self, see: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and not torch.compiler.is_compiling():
            self._see(dict(zip(_ARGUMENTS, args, strict=False)) | kwargs)
        return func(*args, **kwargs)


def largest_logit(call: dict[str, Any], live: Tensor) -> Tensor:
    """max(scale * q.k) over the sampled queries that are `live`, and the keys that each sees."""
    query, key, mask = call["query"], call["key"].float(), call.get("attn_mask")
    (rows, heads, length, width), keys = query.shape, key.shape[2]
    scale = width**-0.5 if call.get("scale") is None else call["scale"]
    places = torch.arange(max(length, keys), device=query.device)
    sampled = torch.cat([places[:length][:QUERY_STRIDE], places[QUERY_STRIDE:length:QUERY_STRIDE]])
    maxima = []
    for at in sampled.split(max(_MOST_LOGITS // (rows * heads * keys), 1)):
        grouped = query[:, :, at].float().reshape(rows, key.shape[1], -1, width)  # By key head.
        logits = (grouped @ key.mT).view(rows, heads, len(at), keys) * scale
        seen = live[:, None, at, None]
        if call.get("is_causal"):
            seen = seen & (places[:keys] <= at[:, None])
        if mask is not None:
            part = mask.expand(rows, heads, length, keys)[:, :, at]
            is_additive = part.is_floating_point()
            seen = seen & (part > torch.finfo(part.dtype).min / 2 if is_additive else part)
        maxima.append(logits.masked_fill_(~seen, -math.inf).amax())
    return torch.stack(maxima).amax()
