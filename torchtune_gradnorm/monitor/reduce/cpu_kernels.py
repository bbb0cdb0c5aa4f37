"""Fused loops over float32 and bfloat16 memory on the CPU, compiled by numba.

ATen's CPU norms either drift (by percents at 10^8 elements) or copy to a wider dtype first. These
loops add each short run in float32 lanes and the runs in float64, which is as exact as float32
allows and runs at the speed of memory. A run whose squares leave float32's range is added again
in float64.

A tensor is a row of `table`: its element count, its element size, then one address an operand.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numba
import numpy as np
import torch

from torchtune_gradnorm.monitor.reduce.cpu_loops import (
    BFLOAT16,
    BLOCK,
    FLOAT32,
    as_table,
    entry,
    load,
    loop,
    own_span,
    share_out,
)

_RUN = 1024  # Elements that are added in float32.
_NARROW, _WIDE = np.float32(0), np.float64(0)


@loop
def _in_range(squares: float) -> bool:
    return 1e-28 < squares < np.inf


@loop
def _squares(address: int, start: int, stop: int, gap: int, kind: Any, zero: Any) -> float:
    """Over four runs, `gap` apart. A core fetches four streams faster than it does one."""
    a = b = c = d = zero
    for i in range(start, stop):
        a += (zero + load(address, i, kind)) ** 2
        b += (zero + load(address, i + gap, kind)) ** 2
        c += (zero + load(address, i + 2 * gap, kind)) ** 2
        d += (zero + load(address, i + 3 * gap, kind)) ** 2
    return _WIDE + a + b + c + d  # In float64: the thread count decides which runs meet here.


@loop
def _magnitudes(address: int, start: int, stop: int, gap: int, kind: Any, zero: Any) -> Any:
    total, largest = _WIDE, np.int32(0)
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
    squares = _squares(address, start, stop, gap, kind, _NARROW)
    total, largest = _WIDE, _NARROW
    if not _in_range(squares):
        squares = _squares(address, start, stop, gap, kind, _WIDE)
        if detail:
            total, largest = _magnitudes(address, start, stop, gap, kind, _WIDE)
    elif detail:
        total, largest = _magnitudes(address, start, stop, gap, kind, _NARROW)
    return squares, total, largest


@loop
def _span_sums(address: int, first: int, last: int, kind: Any, detail: bool) -> Any:
    squares, total, largest = _WIDE, _WIDE, _NARROW
    count = max(last - first, 0)
    # Long streams are fetched fastest, so all whole blocks make one set of four, then the rest.
    whole = count - count % BLOCK
    for begin, gap in ((first, whole // 4), (first + whole, (count - whole) // 4)):
        for start in range(begin, begin + gap, _RUN):
            sums = _run_sums(address, start, min(start + _RUN, begin + gap), gap, kind, detail)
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


@loop
def _adam_run(row: Any, rule: Any, start: int, stop: int, kind: Any, zero: Any) -> Any:
    """The formulas are those of `updates.rules.Rule`."""
    weights, exp_avgs, exp_avg_sqs, is_bfloat16 = row[2], row[3], row[4], row[1] == 2
    rate, correction, eps, decay = rule[0], rule[1], rule[2], rule[3]
    weight_sq, moment_sq, update_sq, lost = zero, zero, zero, _NARROW
    for i in range(start, stop):
        weight, exp_avg = load(weights, i, kind), load(exp_avgs, i, kind)
        update = rate * exp_avg / (np.sqrt(load(exp_avg_sqs, i, kind)) * correction + eps)
        update += decay * (weight + update)
        before = np.float32(weight + update).view(np.int32)
        rounded = np.int32((before + 0x7FFF + ((before >> 16) & 1)) & -0x10000)
        unchanged = np.int32(rounded if is_bfloat16 else before) == np.float32(weight).view(
            np.int32
        )
        lost += np.float32(unchanged & (update != _NARROW))
        weight_sq += (zero + weight) * weight
        moment_sq += (zero + exp_avg) * exp_avg
        update_sq += (zero + update) * update
    return np.float64(weight_sq), np.float64(moment_sq), np.float64(update_sq), np.float64(lost)


@loop
def _add_adam_sums(row: Any, rule: Any, first: int, last: int, kind: Any, out: Any) -> None:
    for start in range(first, last, 2 * _RUN):
        stop = min(start + 2 * _RUN, last)
        sums = _adam_run(row, rule, start, stop, kind, _NARROW)
        if not (_in_range(sums[0]) and _in_range(sums[1]) and _in_range(sums[2])):
            sums = _adam_run(row, rule, start, stop, kind, _WIDE)
        for column in range(4):
            out[column] += sums[column]


@entry
def _adam_share(table: Any, rules: Any, out: Any, thread: int) -> None:
    offset, total = 0, table[:, 0].sum()
    for row in range(len(table)):
        first, last = own_span(offset, table[row, 0], total, thread, len(out))
        offset += table[row, 0]
        if table[row, 1] == 2:
            _add_adam_sums(table[row], rules[row], first, last, BFLOAT16, out[thread, row])
        else:
            _add_adam_sums(table[row], rules[row], first, last, FLOAT32, out[thread, row])


def _all_sums_shares(table: Any, detail: bool, out: Any) -> None:
    for thread in numba.prange(len(out)):
        _sums_share(table, detail, out, np.int64(thread))


def _all_adam_shares(table: Any, rules: Any, out: Any) -> None:
    for thread in numba.prange(len(out)):
        _adam_share(table, rules, out, np.int64(thread))


_SUMS = _sums_share, entry(_all_sums_shares, parallel=True)
_ADAM = _adam_share, entry(_all_adam_shares, parallel=True)


def sums(columns: Sequence[Iterable[int]], *, detail: bool) -> np.ndarray:
    """For each tensor: the sum of squares, and with `detail` the sum and the maximum of |x|."""
    shares = share_out(_SUMS, as_table(columns), 3, detail)
    if not detail:
        return shares[:, :, :1].sum(axis=0)
    return np.column_stack([shares[:, :, :2].sum(axis=0), shares[:, :, 2].max(axis=0)])


def adam_sums(columns: Sequence[Sequence[int]], rules: torch.Tensor) -> torch.Tensor:
    """For each tensor: the squared weights, first moments and updates, and the updates lost."""
    return torch.from_numpy(
        share_out(_ADAM, as_table(columns), 4, rules.float().numpy()).sum(axis=0)
    )
