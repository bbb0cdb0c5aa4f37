"""The stochastic Adam step as one fused loop over CPU memory, compiled by numba.

A tensor is a row of `table`: its element count, its element size, and the addresses of its
weights, gradients and two moments, which are all bfloat16.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from torch import Tensor

from torchtune_gradnorm.monitor.reduce.cpu_loops import (
    BFLOAT16,
    as_table,
    entry,
    load,
    loop,
    own_span,
    share_out,
)
from torchtune_gradnorm.monitor.rounding import formula

_adam_step, _random_bits = loop(formula.adam_step), loop(formula.random_bits)


@intrinsic
def _store(_context: Any, address: Any, index: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        pointer = builder.inttoptr(args[0], context.get_value_type(bits).as_pointer())
        builder.store(args[2], builder.gep(pointer, [args[1]]))

    return numba.void(address, index, bits), generate


@loop
def _sqrt(value: Any) -> Any:
    return np.sqrt(value)


@loop
def _rounded(value: Any, noise: int) -> Any:
    """The noise carries into the top half as often as the bottom half is near to doing so."""
    return np.uint16((np.float32(value).view(np.uint32) + (noise if value == value else 0)) >> 16)


@loop
def _step_span(row: Any, step: int, f: Any, first: int, last: int) -> None:
    weights, gradients, exp_avgs, exp_avg_sqs = row[2], row[3], row[4], row[5]
    factors = f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7]
    for i in range(first, last):
        weight, gradient = load(weights, i, BFLOAT16), load(gradients, i, BFLOAT16)
        moments = load(exp_avgs, i, BFLOAT16), load(exp_avg_sqs, i, BFLOAT16)
        new = _adam_step(weight, gradient, moments[0], moments[1], factors, _sqrt)
        noise = _random_bits(i, step, np.int64(np.float32(weight).view(np.int32)))
        _store(weights, i, _rounded(new[0], noise[0]))
        _store(exp_avgs, i, _rounded(new[1], noise[1]))
        _store(exp_avg_sqs, i, _rounded(new[2], noise[2]))


@entry
def _share(table: Any, steps: Any, factors: Any, out: Any, thread: int) -> None:
    offset, total = 0, table[:, 0].sum()
    for row in range(len(table)):
        first, last = own_span(offset, table[row, 0], total, thread, len(out))
        offset += table[row, 0]
        _step_span(table[row], steps[row], factors[row], first, last)


def _all_shares(table: Any, steps: Any, factors: Any, out: Any) -> None:
    for thread in numba.prange(len(out)):
        _share(table, steps, factors, out, np.int64(thread))


_KERNELS = _share, entry(_all_shares, parallel=True)


def step(columns: Sequence[Iterable[int]], steps: Tensor, factors: Tensor) -> None:
    share_out(_KERNELS, as_table(columns), 0, steps.numpy(), factors.numpy())
