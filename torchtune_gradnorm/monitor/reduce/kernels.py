"""Choosing a fused kernel for a list of tensors. Where there is none, torch's operations serve.

A kernel takes the tensors as columns: their element counts, their element sizes, and their
addresses in each operand.
"""

import functools
import importlib
import importlib.util
import os
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_ELEMENT_SIZES = {torch.float32: 4, torch.bfloat16: 2}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def kernel_for(package: str, device: torch.device) -> ModuleType | None:
    """`package`'s kernel. It is imported only now, so a GPU run never pays for numba."""
    name = _module_name(device.type)
    return importlib.import_module(f"{package}.{name}") if name else None


@functools.cache
def _module_name(device_type: str) -> str | None:
    if device_type == "cpu":
        return "cpu_kernel" if importlib.util.find_spec("numba") else None
    # Triton's kernels have not yet run on a real GPU, so they serve only when asked for.
    is_wanted = device_type == "cuda" and os.environ.get("TORCHTUNE_GRADNORM_TRITON") == "1"
    return "triton_kernel" if is_wanted else None


def element_sizes(tensors: Sequence[Any], device: torch.device) -> list[int]:
    """Bytes an element for the dense tensors on `device` that a kernel can read, and else 0."""
    on_cpu = device.type == "cpu"  # `is_cpu` is quicker than comparing devices.
    return [
        _ELEMENT_SIZES.get(t.dtype, 0)
        if type(t) in _PLAIN_TYPES
        and (t.is_cpu if on_cpu else t.device == device)
        and t.is_contiguous()
        else 0
        for t in tensors
    ]


def readable_sizes(operands: Sequence[Sequence[Tensor]], device: torch.device) -> list[int] | None:
    """The `element_sizes` that all `operands` share, if a kernel can read every tensor."""
    first, *others = (element_sizes(operand, device) for operand in operands)
    return first if all(first) and all(other == first for other in others) else None


def as_columns(sizes: Sequence[int], *operands: Sequence[Tensor]) -> list[Iterable[int]]:
    return [map(Tensor.numel, operands[0]), sizes, *(map(Tensor.data_ptr, o) for o in operands)]
