"""`cpu_kernel`'s step on a GPU, in one launch."""

from collections.abc import Iterable, Sequence

import triton
import triton.language as tl
from torch import Tensor

from torchtune_gradnorm.monitor.reduce.triton_loops import (
    BLOCK,
    block_at,
    jit_formula,
    launch,
    load,
    own_block,
    within,
)
from torchtune_gradnorm.monitor.rounding import formula

_LANES = tl.constexpr(1024)
_adam_step, _random_bits = jit_formula(formula.adam_step), jit_formula(formula.random_bits)


@triton.jit
def _sqrt(value: tl.tensor) -> tl.tensor:
    """Triton 3.6 can pass only its own kind of function as an argument."""
    return tl.sqrt_rn(value)


@triton.jit
def _store(pointers: tl.tensor, value: tl.tensor, noise: tl.tensor, mask: tl.tensor) -> None:
    bits = value.to(tl.uint32, bitcast=True) + tl.where(value == value, noise, 0)
    tl.store(pointers, (bits >> 16).to(tl.uint16), mask)


@triton.jit
def _step_block(block: tl.tuple, step: tl.tensor, f: tl.tensor, aligned: tl.constexpr) -> None:
    addresses, start, length = block
    weights = block_at(addresses, start, 2, aligned)
    gradients = block_at(addresses + 1, start, 2, aligned)
    exp_avgs = block_at(addresses + 2, start, 2, aligned)
    exp_avg_sqs = block_at(addresses + 3, start, 2, aligned)
    factors = [tl.load(f + column) for column in (0, 1, 2, 3, 4, 5, 6, 7)]
    for offset in range(0, BLOCK, _LANES):
        at = offset + tl.arange(0, _LANES)
        mask = within(at, length, aligned)
        weight, gradient = load(weights + at, mask), load(gradients + at, mask)
        exp_avg, exp_avg_sq = load(exp_avgs + at, mask), load(exp_avg_sqs + at, mask)
        new = _adam_step(weight, gradient, exp_avg, exp_avg_sq, factors, _sqrt)
        # The hash keeps 32 bits, so it can wrap round in place of using int64.
        position = start.to(tl.uint32) + at.to(tl.uint32)
        noise = _random_bits(position, step, weight.to(tl.uint32, bitcast=True))
        _store(weights + at, new[0], noise[0], mask)
        _store(exp_avgs + at, new[1], noise[1], mask)
        _store(exp_avg_sqs + at, new[2], noise[2], mask)


@triton.jit(do_not_specialize=["rows"])
def kernel(table: tl.tensor, rows: tl.tensor, steps: tl.tensor, factors: tl.tensor) -> None:
    number, addresses, start, length, _, is_aligned = own_block(table, rows, 4)
    own_step = tl.load(steps + number).to(tl.uint32)
    if is_aligned:
        _step_block((addresses, start, length), own_step, factors + 8 * number, True)
    else:
        _step_block((addresses, start, length), own_step, factors + 8 * number, False)


def step(columns: Sequence[Iterable[int]], steps: Tensor, factors: Tensor) -> None:
    launch(kernel, columns, factors.device, steps, factors)
