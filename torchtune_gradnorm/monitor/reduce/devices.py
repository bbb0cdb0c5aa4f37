"""Moving small tensors between devices without making the host wait for a GPU."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")


def has_float64(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")


def numbers_to_device(
    numbers: Any, device: torch.device, dtype: torch.dtype = torch.float64
) -> Tensor:
    """In place of `torch.tensor(numbers, device=device)`, which is a host sync on a GPU."""
    return to_device(torch.tensor(numbers, dtype=dtype, device=CPU), device)


def summing_device(devices: Iterable[torch.device]) -> torch.device:
    """Where to collect float64 sums from `devices`: on a GPU if one of them is."""
    return next((device for device in devices if device.type == "cuda"), CPU)
