"""A short text that changes when a dataset does."""

import zlib
from typing import Any

import numpy as np

from torchtune_gradnorm.training.data.rows import parts_of

_MOST_SAMPLES = 256  # Tokenizing all of them would take as long as an epoch's loading.
_TOKEN_KEYS = ("tokens", "labels", "input_ids")


def digest(dataset: Any) -> str:
    """Of the tokens of evenly spaced samples, and of all text where a dataset can give that."""
    size = len(dataset)
    indices = np.linspace(0, size - 1, min(size, _MOST_SAMPLES), dtype=np.int64).tolist()
    checksums = [_of_sample(dataset[index]) for index in indices]
    if any(
        _of_sample(dataset[i]) != first for i, first in zip(indices[:8], checksums, strict=False)
    ):
        checksums = []  # It is augmented at random, so its samples say nothing.
    checksums += (
        part.content_digest() for part in parts_of(dataset) if hasattr(part, "content_digest")
    )
    return f"{zlib.crc32(repr(checksums).encode()):08x}"


def _of_sample(sample: dict[str, Any]) -> int:
    keys = sorted(key for key in sample if key.endswith(_TOKEN_KEYS))
    return zlib.crc32(b"".join(np.asarray(sample[key], dtype="<i8").tobytes() for key in keys))
