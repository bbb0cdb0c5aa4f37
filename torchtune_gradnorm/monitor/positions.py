"""Which positions of a micro-batch count in the activation metrics."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Positions:
    """Masks of shape (rows, length). Without them, every position counts.

    Attributes:
        live: Those that a target can depend on: prompts and answers, and no padding.
        targets: Those that predict a target.
        unpadded: Where in the flattened batch the tokens are, if they may run as rows of length 1.
        shared: How many of those, from the first on, stand for a token of every row.
    """

    live: Tensor | None = None
    targets: Tensor | None = None
    unpadded: Tensor | None = None
    shared: int = 0

    @classmethod
    def of_targets(cls, targets: Tensor, attended: Tensor | None = None) -> "Positions":
        live = targets.flip(1).cumsum(1).flip(1) > 0
        return cls(live if attended is None else live & attended, targets)

    @classmethod
    def of_call(cls, keywords: Mapping[str, Any], *, is_causal_lm: bool) -> "Positions":
        """What the caller has declared, or else what a transformers model's keywords show."""
        if make := _declared.get():
            return make()
        mask, labels, shifted = (
            value if isinstance(value, Tensor) and value.ndim == 2 else None
            for value in map(keywords.get, ("attention_mask", "labels", "shift_labels"))
        )
        attended = None if mask is None else mask != 0
        if shifted is None and labels is not None:
            shifted = F.pad(labels[:, 1:], (0, 1), value=-100)
        if shifted is None or not is_causal_lm:
            return cls(attended, attended)
        return cls.of_targets(shifted != -100, attended)

    def live_in(self, shape: torch.Size, device: torch.device) -> Tensor | None:
        """The mask for values with one entry a position. None if they are laid out otherwise."""
        if self.live is None:
            return torch.ones(shape, dtype=torch.bool, device=device)
        return self.live.to(device) if shape == self.live.shape else None

    def counts_in(self, shape: torch.Size, device: torch.device) -> Tensor | None:
        """Like `live_in`, for unpadded tokens too: how many positions each entry stands for."""
        if self.live is None or self.unpadded is None or shape != (len(self.unpadded), 1):
            return self.live_in(shape, device)
        counts = self.live.flatten()[self.unpadded, None].long()
        counts[: self.shared] *= len(self.live)
        return counts.to(device)

    def targets_in(self, shape: torch.Size, device: torch.device, selected: bool) -> Tensor | None:
        """Like `live_in`. `selected` logits are the targets' alone, followed by filler."""
        if self.targets is None:
            return self.live_in(shape, device)
        if selected and len(shape) == 2 and shape[0] == 1:
            return torch.arange(shape[1], device=device)[None] < self.targets.sum()
        return self.targets.to(device) if shape == self.targets.shape else None


_declared: ContextVar[Callable[[], Positions] | None] = ContextVar("positions", default=None)


@contextlib.contextmanager
def declared_positions(make: Callable[[], Positions]) -> Iterator[None]:
    """For a model that is not given its labels. `make` is called on measured steps alone."""
    token = _declared.set(make)
    try:
        yield
    finally:
        _declared.reset(token)
