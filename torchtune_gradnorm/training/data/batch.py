"""A micro-batch, counted on the host and then moved to the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchtune_gradnorm.monitor.reduce.devices import to_device


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One rank's samples for one forward pass.

    Attributes:
        inputs: The model's keyword arguments.
        labels: For each position the next token, or the ignore index.
        positions: Where in the flattened `labels` the targets are.
        live_positions: Those that a target can depend on: each row's, up to its last target.
            The shared ones stand once, in the first row.
        shared: How many tokens before any target all rows begin with, such as a system prompt.
        tokens: How many targets there are.
        samples: How many rows of the dataset it holds.
        weight: What the loss is a mean over: `tokens`, or for preference pairs `samples`.
        sample_ids: Each sample's index in the dataset. Empty for generated data.
        row_ids: The same, but with each pack replaced by the rows that it was made from.
        owners: For each target, the place of its row in `row_ids`. It stays on the host.
    """

    inputs: dict[str, Any]
    labels: Tensor
    positions: Tensor
    live_positions: Tensor
    shared: int = 0
    tokens: int
    samples: int
    weight: int
    sample_ids: tuple[int, ...] = ()
    row_ids: tuple[int, ...] = ()
    owners: Tensor

    @classmethod
    def from_collated(
        cls,
        collated: dict[str, Any],
        ignore_index: int,
        device: torch.device,
        *,
        pairs: bool,
        sample_ids: Sequence[int] = (),
        row_ids: Sequence[int] = (),
        is_packed: bool = False,
    ) -> "Batch":
        labels = torch.nn.functional.pad(collated.pop("labels")[:, 1:], (0, 1), value=ignore_index)
        is_target = labels.numpy() != ignore_index
        is_live = np.logical_or.accumulate(is_target[:, ::-1], axis=1)[:, ::-1]
        is_live[0, 0] = True  # A batch with no target still runs one dummy position.
        shared = 0
        if collated.keys() == {"tokens"} and collated["tokens"].shape == labels.shape:
            tokens = collated["tokens"].numpy()
            shared = int(((tokens != tokens[0]) | is_target).any(axis=0).argmax())
            shared *= len(labels) > 1 and bool(is_target.any(axis=1).all())
            is_live[1:, :shared] = False
        positions, live = (torch.from_numpy(np.flatnonzero(mask)) for mask in (is_target, is_live))
        samples = len(labels) // 2 if pairs else len(labels)
        owners = positions // labels.shape[1] % samples
        if is_packed:
            starts = collated["input_pos"].numpy() == 0
            starts[:, 0] = True
            owners = torch.from_numpy(starts.cumsum()[positions.numpy() + 1] - 1)
        elif samples != len(row_ids):  # A `collate_fn` has joined or split them.
            row_ids = ()
        return cls(
            inputs=tree_map_only(Tensor, lambda tensor: to_device(tensor, device), collated),
            labels=to_device(labels, device),
            positions=to_device(positions, device),
            live_positions=to_device(live, device),
            shared=shared,
            tokens=len(positions),
            samples=samples,
            weight=samples if pairs else len(positions),
            sample_ids=tuple(sample_ids),
            row_ids=tuple(row_ids),
            owners=owners,
        )
