"""`cpu_kernel`'s sums on a GPU, from one launch that reads the optimizer's state once.

It takes the same table. Each program adds up one block of one tensor in float32 lanes, and again in
float64 if the squares leave float32's range.
"""

import types
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchtune_gradnorm.monitor.reduce.devices import CPU, to_device
from torchtune_gradnorm.monitor.updates import formula

_LANES, _BLOCK = tl.constexpr(1024), tl.constexpr(32 * 1024)

# Triton's interpreter looks for `tl` among a function's globals, so the formula gets ours.
_last_update = triton.jit(types.FunctionType(formula.last_update.__code__, globals()))


@triton.jit
def _block_sums(
    row: tl.tensor, factors: tl.tensor, start: tl.tensor, kind: tl.constexpr, wide: tl.constexpr
) -> tuple:
    count = tl.load(row)
    weights = tl.load(row + 2).to(tl.pointer_type(kind))
    exp_avgs = tl.load(row + 3).to(tl.pointer_type(kind))
    exp_avg_sqs = tl.load(row + 4).to(tl.pointer_type(kind))
    rate, correction = tl.load(factors), tl.load(factors + 1)
    eps, decay = tl.load(factors + 2), tl.load(factors + 3)
    weight_sq, moment_sq = tl.zeros([_LANES], wide), tl.zeros([_LANES], wide)
    update_sq, lost = tl.zeros([_LANES], wide), tl.zeros([_LANES], wide)
    for offset in range(0, _BLOCK, _LANES):
        at = start + offset + tl.arange(0, _LANES)
        weight = tl.load(weights + at, at < count, 0.0).to(tl.float32)
        exp_avg = tl.load(exp_avgs + at, at < count, 0.0).to(tl.float32)
        root = tl.sqrt(tl.load(exp_avg_sqs + at, at < count, 1.0).to(tl.float32))
        update = _last_update(weight, exp_avg, root, rate, correction, eps, decay)
        before = (weight + update).to(tl.int32, bitcast=True)
        if kind == tl.bfloat16:
            before = (before + 0x7FFF + ((before >> 16) & 1)) & -0x10000
        lost += ((before == weight.to(tl.int32, bitcast=True)) & (update != 0)).to(wide)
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
def _store_sums(
    row: tl.tensor, factors: tl.tensor, start: tl.tensor, out: tl.tensor, kind: tl.constexpr
) -> None:
    weight, moment, update, lost = _block_sums(row, factors, start, kind, tl.float32)
    least, total = tl.minimum(tl.minimum(weight, moment), update), weight + moment + update
    if (least < 1e-28) | (total > 1e38):
        weight, moment, update, lost = _block_sums(row, factors, start, kind, tl.float64)
    tl.store(out, weight)
    tl.store(out + 1, moment)
    tl.store(out + 2, update)
    tl.store(out + 3, lost)


@triton.jit
def kernel(
    table: tl.tensor, factors: tl.tensor, rows: tl.tensor, blocks: tl.tensor, out: tl.tensor
) -> None:
    program = tl.program_id(0)
    number, start = tl.load(rows + program), tl.load(blocks + program) * _BLOCK
    row = table + 5 * number
    if tl.load(row + 1) == 2:
        _store_sums(row, factors + 4 * number, start, out + 4 * program, tl.bfloat16)
    else:
        _store_sums(row, factors + 4 * number, start, out + 4 * program, tl.float32)


def adam_sums(columns: Sequence[Sequence[int]], factors: Tensor) -> Tensor:
    """As `cpu_kernel.adam_sums`, on the device of `factors`. No host sync."""
    table = torch.tensor(columns, device=CPU).T.contiguous()
    counts = -(-table[:, 0] // _BLOCK.value)
    rows = torch.repeat_interleave(counts)
    blocks = torch.arange(len(rows), device=CPU) - (counts.cumsum(0) - counts)[rows]
    table, rows, blocks = (to_device(part, factors.device) for part in (table, rows, blocks))
    out = factors.new_empty(len(rows), 4)
    with torch.cuda.device_of(factors):
        kernel[(len(rows),)](table, factors.float(), rows, blocks, out)
    return out.new_zeros(len(table), 4).index_add_(0, rows, out)
