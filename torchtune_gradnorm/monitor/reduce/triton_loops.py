"""What the Triton kernels share: one launch for all tensors, with a program for each block.

A tensor is a row of `table`: its first program's number, then the columns of `kernels.py`.
"""

import itertools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from torchtune_gradnorm.monitor.reduce.devices import to_device

BLOCK = tl.constexpr(1 << 15)


def launch(kernel: Any, columns: Sequence[Iterable[int]], device: torch.device, *rest: Any) -> None:
    """No host sync. `kernel` takes the table and its number of rows, and then `rest`."""
    table, programs = _as_table(columns, device)
    with torch.cuda.device_of(table):
        kernel[(programs,)](table, len(table), *rest)


def launch_and_add(
    kernel: Any,
    columns: Sequence[Iterable[int]],
    device: torch.device,
    *rest: Any,
    sums: int,
    maxima: int = 0,
) -> torch.Tensor:
    """Like `launch`, for a kernel whose last argument has a row for each program's results.

    A second launch makes a row for each tensor of them. Atomic additions would save it, but their
    order varies, and a run must repeat to the last bit.
    """
    table, programs = _as_table(columns, device)
    rows, width = table.shape
    parts = table.new_empty(programs, sums + maxima, dtype=torch.float64)
    out = parts.new_empty(rows, sums + maxima)
    with torch.cuda.device_of(table):
        kernel[(programs,)](table, rows, *rest, parts)
        add_parts[(rows, sums + maxima)](table, parts, out, width, sums)
    return out


def _as_table(columns: Sequence[Iterable[int]], device: torch.device) -> tuple[torch.Tensor, int]:
    values = np.fromiter(itertools.chain(*columns), np.int64).reshape(len(columns), -1)
    programs = (values[0] + BLOCK.value - 1) // BLOCK.value
    ends = programs.cumsum()
    table = np.empty((len(ends), 1 + len(columns)), np.int64)
    table[:, 0], table[:, 1:] = ends - programs, values.T
    return to_device(torch.from_numpy(table), device), int(ends[-1])


@triton.jit(do_not_specialize=["width", "sums"])
def add_parts(
    table: tl.tensor, parts: tl.tensor, out: tl.tensor, width: tl.tensor, sums: tl.tensor
) -> None:
    row, column, columns = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    first = tl.load(table + width * row)
    end = first + tl.cdiv(tl.load(table + width * row + 1), BLOCK)
    total, largest = tl.zeros([1024], tl.float64), tl.zeros([1024], tl.int64)
    while first < end:
        at = first + tl.arange(0, 1024)
        part = tl.load(parts + at * columns + column, at < end, 0)
        total += part
        largest = tl.maximum(largest, part.to(tl.int64, bitcast=True))  # NaN is on top.
        first += 1024
    maximum = tl.max(largest).to(tl.float64, bitcast=True)
    tl.store(out + row * columns + column, tl.where(column < sums, tl.sum(total), maximum))


def jit_formula(formula: Callable[..., Any]) -> Any:
    """Triton's interpreter wants `tl` among a function's globals, and its compiler `constexpr`s."""
    known = formula.__globals__
    constants = {name: tl.constexpr(known[name]) for name in known if type(known[name]) is int}
    return triton.jit(types.FunctionType(formula.__code__, known | constants | {"tl": tl}))


@triton.jit
def own_block(table: tl.tensor, rows: tl.tensor, operands: tl.constexpr) -> tuple:
    """This program's row, the addresses in it, and its block's start, length and element size.

    The last result says whether the block can move 16 bytes at a time.
    """
    program, width = tl.program_id(0), 3 + operands
    number, after = rows * 0, rows
    while after - number > 1:
        middle = (number + after) // 2
        has_begun = tl.load(table + width * middle) <= program
        number, after = tl.where(has_begun, middle, number), tl.where(has_begun, after, middle)
    row = table + width * number
    start = (program - tl.load(row)) * BLOCK
    length = tl.minimum(tl.load(row + 1) - start, BLOCK).to(tl.int32)
    is_aligned = length % 8 == 0
    for operand in tl.static_range(operands):
        is_aligned &= tl.load(row + 3 + operand) % 16 == 0
    return number, row + 3, start, length, tl.load(row + 2), is_aligned


@triton.jit
def block_at(
    address: tl.tensor, start: tl.tensor, size: tl.constexpr, aligned: tl.constexpr
) -> tl.tensor:
    """A pointer to a block's bits. `address` points into the table."""
    kind: tl.constexpr = tl.uint16 if size == 2 else tl.uint32
    pointer = (tl.load(address) + start * size).to(tl.pointer_type(kind))
    if aligned:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def within(at: tl.tensor, length: tl.tensor, aligned: tl.constexpr) -> tl.tensor:
    """The mask. Rounding an aligned length changes nothing, and lets the compiler know."""
    if aligned:
        length = length // 8 * 8
    return at < length


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As float32, and zero outside `mask`. A bfloat16 is the top half of one."""
    bits = tl.load(pointers, mask, 0)
    if bits.dtype == tl.uint16:
        bits = bits.to(tl.uint32) << 16
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def in_range(squares: tl.tensor) -> tl.tensor:
    """Whether float32 has held a sum of squares without underflow or overflow."""
    return (squares > 1e-28) & (squares < 1e38)
