"""`cpu_kernel`'s sums on a GPU, from one read of the optimizer's state.

Each block is added in float32, and again in float64 if its squares leave float32's range.
"""

from collections.abc import Iterable, Sequence

import triton
import triton.language as tl
from torch import Tensor

from torchtune_gradnorm.monitor.reduce.triton_loops import (
    BLOCK,
    block_at,
    in_range,
    jit_formula,
    launch_and_add,
    load,
    own_block,
    within,
)
from torchtune_gradnorm.monitor.updates import formula

_LANES = tl.constexpr(1024)
_last_update = jit_formula(formula.last_update)


@triton.jit
def _sums(block: tl.tuple, size: tl.constexpr, aligned: tl.constexpr, wide: tl.constexpr) -> tuple:
    addresses, start, length, factors = block
    weights = block_at(addresses, start, size, aligned)
    exp_avgs = block_at(addresses + 1, start, size, aligned)
    exp_avg_sqs = block_at(addresses + 2, start, size, aligned)
    rate, correction = tl.load(factors), tl.load(factors + 1)
    eps, decay = tl.load(factors + 2), tl.load(factors + 3)
    weight_sq, moment_sq = tl.zeros([_LANES], wide), tl.zeros([_LANES], wide)
    update_sq, lost = tl.zeros([_LANES], wide), tl.zeros([_LANES], tl.int32)
    for offset in range(0, BLOCK, _LANES):
        at = offset + tl.arange(0, _LANES)
        mask = within(at, length, aligned)
        weight, exp_avg = load(weights + at, mask), load(exp_avgs + at, mask)
        root = tl.sqrt(tl.where(mask, load(exp_avg_sqs + at, mask), 1.0))  # eps may be 0.
        update = _last_update(weight, exp_avg, root, rate, correction, eps, decay)
        before = (weight + update).to(tl.int32, bitcast=True)
        if size == 2:
            before = (before + 0x7FFF + ((before >> 16) & 1)) & -0x10000
        lost += ((before == weight.to(tl.int32, bitcast=True)) & (update != 0)).to(tl.int32)
        weight_sq += weight.to(wide) * weight.to(wide)
        moment_sq += exp_avg.to(wide) * exp_avg.to(wide)
        update_sq += update.to(wide) * update.to(wide)
    return (
        tl.sum(weight_sq).to(tl.float64),
        tl.sum(moment_sq).to(tl.float64),
        tl.sum(update_sq).to(tl.float64),
        tl.sum(lost).to(tl.float64),
    )


@triton.jit
def _store_sums(block: tl.tuple, is_aligned: tl.tensor, out: tl.tensor, size: tl.constexpr) -> None:
    if is_aligned:
        weight, moment, update, lost = _sums(block, size, True, tl.float32)
    else:
        weight, moment, update, lost = _sums(block, size, False, tl.float32)
    if ~(in_range(weight) & in_range(moment) & in_range(update)):
        weight, moment, update, lost = _sums(block, size, False, tl.float64)
    tl.store(out, weight)
    tl.store(out + 1, moment)
    tl.store(out + 2, update)
    tl.store(out + 3, lost)


@triton.jit(do_not_specialize=["rows"])
def kernel(table: tl.tensor, rows: tl.tensor, factors: tl.tensor, out: tl.tensor) -> None:
    number, addresses, start, length, size, is_aligned = own_block(table, rows, 3)
    block = addresses, start, length, factors + 4 * number
    if size == 2:
        _store_sums(block, is_aligned, out + 4 * tl.program_id(0), 2)
    else:
        _store_sums(block, is_aligned, out + 4 * tl.program_id(0), 4)


def adam_sums(columns: Sequence[Iterable[int]], factors: Tensor) -> Tensor:
    """As `cpu_kernel.adam_sums`, on the device of `factors`."""
    return launch_and_add(kernel, columns, factors.device, factors.float(), sums=4)
