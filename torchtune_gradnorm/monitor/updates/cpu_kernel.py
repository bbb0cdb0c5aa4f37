"""The optimizer metrics' sums for Adam, as one fused loop over CPU memory, compiled by numba.

A tensor is a row of `table`: its element count, its element size, and the addresses of its weights
and its two moments.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numba
import numpy as np
import torch

from torchtune_gradnorm.monitor.reduce.cpu_loops import (
    BFLOAT16,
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
from torchtune_gradnorm.monitor.updates import formula

_last_update = loop(formula.last_update)


@loop
def _run_sums(row: Any, factors: Any, start: int, stop: int, kind: Any, zero: Any) -> Any:
    weights, exp_avgs, exp_avg_sqs, is_bfloat16 = row[2], row[3], row[4], row[1] == 2
    rate, correction, eps, decay = factors[0], factors[1], factors[2], factors[3]
    weight_sq, moment_sq, update_sq, lost = zero, zero, zero, NARROW
    for i in range(start, stop):
        weight, exp_avg = load(weights, i, kind), load(exp_avgs, i, kind)
        root = np.sqrt(load(exp_avg_sqs, i, kind))
        update = _last_update(weight, exp_avg, root, rate, correction, eps, decay)
        before = np.float32(weight + update).view(np.int32)
        rounded = np.int32((before + 0x7FFF + ((before >> 16) & 1)) & -0x10000)
        stored = np.int32(rounded if is_bfloat16 else before)
        lost += np.float32((stored == np.float32(weight).view(np.int32)) & (update != NARROW))
        weight_sq += (zero + weight) * weight
        moment_sq += (zero + exp_avg) * exp_avg
        update_sq += (zero + update) * update
    return np.float64(weight_sq), np.float64(moment_sq), np.float64(update_sq), np.float64(lost)


@loop
def _add_sums(row: Any, factors: Any, first: int, last: int, kind: Any, out: Any) -> None:
    for start in range(first, last, 2 * RUN):
        stop = min(start + 2 * RUN, last)
        sums = _run_sums(row, factors, start, stop, kind, NARROW)
        if not (in_range(sums[0]) and in_range(sums[1]) and in_range(sums[2])):
            sums = _run_sums(row, factors, start, stop, kind, WIDE)
        for column in range(4):
            out[column] += sums[column]


@entry
def _share(table: Any, factors: Any, out: Any, thread: int) -> None:
    offset, total = 0, table[:, 0].sum()
    for row in range(len(table)):
        first, last = own_span(offset, table[row, 0], total, thread, len(out))
        offset += table[row, 0]
        if table[row, 1] == 2:
            _add_sums(table[row], factors[row], first, last, BFLOAT16, out[thread, row])
        else:
            _add_sums(table[row], factors[row], first, last, FLOAT32, out[thread, row])


def _all_shares(table: Any, factors: Any, out: Any) -> None:
    for thread in numba.prange(len(out)):
        _share(table, factors, out, np.int64(thread))


_KERNELS = _share, entry(_all_shares, parallel=True)


def adam_sums(columns: Sequence[Iterable[int]], factors: torch.Tensor) -> torch.Tensor:
    """For each tensor: the squared weights, first moments and updates, and the updates lost."""
    shares = share_out(_KERNELS, as_table(columns), 4, factors.float().numpy())
    return torch.from_numpy(shares.sum(axis=0))
