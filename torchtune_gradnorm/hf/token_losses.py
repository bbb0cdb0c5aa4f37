"""Each target's loss, from what a transformers model's forward pass has left."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_NODES = 24  # Between a model's loss and its cross-entropy.


def token_losses(output: Mapping[str, Any], targets: Tensor) -> Tensor | None:
    """One for each of `targets`, and meaningless where one is ignored. None if none is at hand."""
    if type(own := output.get("log_probs")) is Tensor and "label_mask" in output:
        # TRL's fused head. It leaves out the last position, unless the labels came shifted.
        missing = targets.shape[1] - own.shape[1]
        return F.pad(-own, (0, missing)) if missing in (0, 1) else None
    places = targets.reshape(-1, 1).clamp(min=0)
    log_probs, logits = _saved_log_probs(output.get("loss")), output.get("logits")
    if log_probs is not None and log_probs.ndim == 2 and len(log_probs) == len(places):
        return -log_probs.gather(1, places.to(log_probs.device))
    if type(logits) is Tensor and logits.shape[:-1].numel() == len(places):
        rows = logits.reshape(len(places), -1).split(1024)  # So that float32 copies stay small.
        parts = zip(rows, places[:, 0].to(logits.device).split(1024), strict=True)
        return torch.cat([F.cross_entropy(z.float(), y, reduction="none") for z, y in parts])
    return None


def _saved_log_probs(loss: Any) -> Tensor | None:
    """Cross-entropy keeps them for its backward pass, which spares us a pass over the logits."""
    nodes: deque[Any] = deque([getattr(loss, "grad_fn", None)])
    for _ in range(_MOST_NODES):
        if not nodes or (node := nodes.popleft()) is None:
            return None
        if node.name() == "NllLossBackward0":
            return node._saved_self if type(node._saved_self) is Tensor else None
        nodes += (earlier for earlier, _ in node.next_functions if earlier)
    return None
