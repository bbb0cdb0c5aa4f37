"""`cpu_kernel`'s sums on a GPU, from one read of each tensor.

Most cards are slow at float64. So a block is added in float32, and again in float64 only if its
squares leave float32's range. The blocks' sums are added in float64.
"""

from collections.abc import Iterable, Sequence

import torch
import triton
import triton.language as tl

from torchtune_gradnorm.monitor.reduce.triton_loops import (
    BLOCK,
    block_at,
    in_range,
    launch_and_add,
    load,
    own_block,
    within,
)

_LANES = tl.constexpr(2048)


@triton.jit
def _sums(block: tl.tuple, size: tl.constexpr, aligned: tl.constexpr, wide: tl.constexpr) -> tuple:
    address, start, length = block
    pointer = block_at(address, start, size, aligned)
    squares, total = tl.zeros([_LANES], wide), tl.zeros([_LANES], wide)
    largest = tl.zeros([_LANES], tl.int32)  # Bits order as values do, NaN on top.
    for offset in range(0, BLOCK, _LANES):
        at = offset + tl.arange(0, _LANES)
        value = tl.abs(load(pointer + at, within(at, length, aligned)))
        squares += value.to(wide) * value.to(wide)
        total += value.to(wide)
        largest = tl.maximum(largest, value.to(tl.int32, bitcast=True))
    return tl.sum(squares).to(tl.float64), tl.sum(total).to(tl.float64), tl.max(largest)


@triton.jit
def _store_sums(
    block: tl.tuple, is_aligned: tl.tensor, out: tl.tensor, size: tl.constexpr, detail: tl.constexpr
) -> None:
    if is_aligned:
        squares, total, largest = _sums(block, size, True, tl.float32)
    else:
        squares, total, largest = _sums(block, size, False, tl.float32)
    if (largest != 0) & ~in_range(squares):
        squares, total, largest = _sums(block, size, False, tl.float64)
    tl.store(out, squares)
    if detail:
        tl.store(out + 1, total)
        tl.store(out + 2, largest.to(tl.float32, bitcast=True).to(tl.float64))


@triton.jit(do_not_specialize=["rows"])
def kernel(table: tl.tensor, rows: tl.tensor, detail: tl.constexpr, out: tl.tensor) -> None:
    _, address, start, length, size, is_aligned = own_block(table, rows, 1)
    out += tl.program_id(0) * (3 if detail else 1)
    if size == 2:
        _store_sums((address, start, length), is_aligned, out, 2, detail)
    else:
        _store_sums((address, start, length), is_aligned, out, 4, detail)


def sums(columns: Sequence[Iterable[int]], device: torch.device, *, detail: bool) -> torch.Tensor:
    """As `cpu_kernel.sums`, on `device`."""
    return launch_and_add(kernel, columns, device, detail, sums=1 + detail, maxima=int(detail))
