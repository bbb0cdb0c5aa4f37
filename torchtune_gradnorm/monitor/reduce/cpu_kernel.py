"""The norms' sums, as fused loops over float32 and bfloat16 memory on the CPU, compiled by numba.

ATen's CPU norms either drift (by percents at 10^8 elements) or copy to a wider dtype first. These
loops add each short run in float32 lanes and the runs in float64, which is as exact as float32
allows and runs at the speed of memory. A run whose squares leave float32's range is added again
in float64.

A tensor is a row of `table`: its element count, its element size, and its address.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numba
import numpy as np

from torchtune_gradnorm.monitor.reduce.cpu_loops import (
    BFLOAT16,
    BLOCK,
    FLOAT32,
    NARROW,
    RUN,
    WIDE,
    as_table,
    entry,
    in_range,
    load,
    loop,
    own_span,
    share_out,
)


@loop
def _squares(address: int, start: int, stop: int, gap: int, kind: Any, zero: Any) -> float:
    """Over four runs, `gap` apart. A core fetches four streams faster than it does one."""
    a = b = c = d = zero
    for i in range(start, stop):
        a += (zero + load(address, i, kind)) ** 2
        b += (zero + load(address, i + gap, kind)) ** 2
        c += (zero + load(address, i + 2 * gap, kind)) ** 2
        d += (zero + load(address, i + 3 * gap, kind)) ** 2
    return WIDE + a + b + c + d  # In float64: the thread count decides which runs meet here.


@loop
def _magnitudes(address: int, start: int, stop: int, gap: int, kind: Any, zero: Any) -> Any:
    total, largest = WIDE, np.int32(0)
    for stream in range(4):
        part = zero
        for i in range(start + stream * gap, stop + stream * gap):
            value = np.float32(abs(load(address, i, kind)))
            part += value
            largest = max(largest, value.view(np.int32))  # Bits order as values do, NaN on top.
        total += part
    return total, np.int32(largest).view(np.float32)


@loop
def _run_sums(address: int, start: int, stop: int, gap: int, kind: Any, detail: bool) -> Any:
    squares = _squares(address, start, stop, gap, kind, NARROW)
    total, largest = WIDE, NARROW
    if not in_range(squares):
        squares = _squares(address, start, stop, gap, kind, WIDE)
        if detail:
            total, largest = _magnitudes(address, start, stop, gap, kind, WIDE)
    elif detail:
        total, largest = _magnitudes(address, start, stop, gap, kind, NARROW)
    return squares, total, largest


@loop
def _span_sums(address: int, first: int, last: int, kind: Any, detail: bool) -> Any:
    squares, total, largest = WIDE, WIDE, NARROW
    count = max(last - first, 0)
    # Long streams are fetched fastest, so all whole blocks make one set of four, then the rest.
    whole = count - count % BLOCK
    for begin, gap in ((first, whole // 4), (first + whole, (count - whole) // 4)):
        for start in range(begin, begin + gap, RUN):
            sums = _run_sums(address, start, min(start + RUN, begin + gap), gap, kind, detail)
            squares, total = squares + sums[0], total + sums[1]
            largest = np.maximum(largest, sums[2])
    for i in range(last - count % 4, last):
        value = abs(load(address, i, kind))
        squares, total = squares + np.float64(value) ** 2, total + value
        largest = np.maximum(largest, value)
    return squares, total, np.float64(largest)


@entry
def _sums_share(table: Any, detail: bool, out: Any, thread: int) -> None:
    offset, total = 0, table[:, 0].sum()
    for row in range(len(table)):
        first, last = own_span(offset, table[row, 0], total, thread, len(out))
        offset += table[row, 0]
        if table[row, 1] == 2:
            sums = _span_sums(table[row, 2], first, last, BFLOAT16, detail)
        else:
            sums = _span_sums(table[row, 2], first, last, FLOAT32, detail)
        out[thread, row, 0], out[thread, row, 1], out[thread, row, 2] = sums


def _all_sums_shares(table: Any, detail: bool, out: Any) -> None:
    for thread in numba.prange(len(out)):
        _sums_share(table, detail, out, np.int64(thread))


_SUMS = _sums_share, entry(_all_sums_shares, parallel=True)


def sums(columns: Sequence[Iterable[int]], *, detail: bool) -> np.ndarray:
    """For each tensor: the sum of squares, and with `detail` the sum and the maximum of |x|."""
    shares = share_out(_SUMS, as_table(columns), 3, detail)
    if not detail:
        return shares[:, :, :1].sum(axis=0)
    return np.column_stack([shares[:, :, :2].sum(axis=0), shares[:, :, 2].max(axis=0)])
