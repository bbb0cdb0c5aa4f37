"""The sums behind the optimizer metrics, for shards whose last update follows a `Rule`."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchtune_gradnorm.monitor.reduce.devices import numbers_to_device, to_device
from torchtune_gradnorm.monitor.reduce.kernels import as_columns, kernel_for, readable_sizes
from torchtune_gradnorm.monitor.reduce.shards import blocks
from torchtune_gradnorm.monitor.reduce.sums import SQUARES, NormAccumulator, local_sums
from torchtune_gradnorm.monitor.updates.formula import last_update
from torchtune_gradnorm.monitor.updates.rules import Rule

WEIGHT, MOMENT, UPDATE, LOST, COLUMNS = range(5)

# A GPU wants few launches, and four temporaries must stay under 64 MiB. A stack is one more copy.
_BLOCK_BYTES, _STACK_ELEMENTS = 15 << 20, 1 << 20

Operands = Sequence[Tensor]  # One shard's weights, exp_avg, and any exp_avg_sq.


def update_sums(rules: Sequence[Rule], device: torch.device) -> Tensor:
    """A row of WEIGHT, MOMENT, UPDATE and LOST for each shard of each rule."""
    factors = _factors(rules, device)
    if all(len(rule.operands) == 3 for rule in rules):
        operands = [[shard for rule in rules for shard in rule.operands[c]] for c in range(3)]
        sizes = readable_sizes(operands, device)
        if sizes and (kernel := kernel_for(__package__, device)):
            return kernel.adam_sums(as_columns(sizes, *operands), factors)
    return _sums_with_torch([s for r in rules for s in zip(*r.operands, strict=True)], factors)


def norm_sums(
    weights: Sequence[Tensor], moments: Sequence[Tensor | None], device: torch.device
) -> Tensor:
    """Rows like those of `update_sums`, with UPDATE and LOST at zero."""
    sums = torch.zeros(len(weights), COLUMNS, dtype=torch.float64, device=device)
    sums[:, WEIGHT] = to_device(local_sums(weights)[:, SQUARES], device)
    sums[:, MOMENT] = to_device(local_sums(moments)[:, SQUARES], device)
    return sums


def _factors(rules: Sequence[Rule], device: torch.device) -> Tensor:
    """For each shard: the rate, exp_avg_sq's bias correction, eps, and weight decay's share."""
    # A fused optimizer keeps its step counts on the device, so the corrections are made there.
    counts = [step for rule in rules for step in rule.steps]
    if len({step.device for step in counts}) > 1:
        counts = [to_device(step, device) for step in counts]
    steps = to_device(torch.stack(counts), device).double()
    numbers = [(rule.lr, rule.decay, *rule.betas, rule.eps) for rule in rules]
    by_shard = torch.tensor(numbers, dtype=torch.float64, device="cpu").repeat_interleave(
        torch.tensor([len(rule.steps) for rule in rules], device="cpu"), dim=0
    )
    lr, decay, beta1, beta2, eps = to_device(by_shard, device).T
    return torch.stack(
        [lr / (1 - beta1**steps), (1 - beta2**steps).rsqrt(), eps, lr * decay / (1 - lr * decay)],
        dim=1,
    )


def _sums_with_torch(shards: Sequence[Operands], factors: Tensor) -> Tensor:
    """The CPU kernel's sums on any device, with one stack of temporaries at a time."""
    device, stacks = factors.device, list(_stacks(shards))
    rows = [row for stack in stacks for row, _ in stack]
    index = numbers_to_device(rows, device, torch.long)
    updates, lost = NormAccumulator(), [index[:0]]
    for stack, own_factors in zip(stacks, factors[index].split([*map(len, stacks)]), strict=True):
        columns = zip(*(operands for _, operands in stack), strict=True)
        stacked = [torch.stack(column) if len(stack) > 1 else column[0][None] for column in columns]
        lost.append(to_device(_read_updates(updates, own_factors, *stacked), device))

    sums = norm_sums([shard[0] for shard in shards], [shard[1] for shard in shards], device)
    sums[:, UPDATE].index_add_(0, index, to_device(updates.table()[:, SQUARES], device))
    sums[:, LOST].index_add_(0, index, torch.cat(lost).double())
    return sums


def _stacks(shards: Sequence[Operands]) -> Iterator[list[tuple[int, Operands]]]:
    """Large shards in blocks, and small ones of one shape together, each with its row."""
    alike: dict[object, list[tuple[int, Operands]]] = {}
    for row, shard in enumerate(shards):
        most = _BLOCK_BYTES // max(shard[0].element_size(), 4)  # Temporaries are fp32 or wider.
        for block in zip(*(blocks(operand, most) for operand in shard), strict=True):
            if block[0].numel():
                kind = block[0].shape, block[0].device, *(operand.dtype for operand in block)
                alike.setdefault(kind, []).append((row, block))
    for group in alike.values():
        height = max(_STACK_ELEMENTS // group[0][1][0].numel(), 1)
        yield from (group[start : start + height] for start in range(0, len(group), height))


def _read_updates(
    norms: NormAccumulator,
    factors: Tensor,
    weight: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor | None = None,
) -> Tensor:
    """Give `norms` the update of each tensor in a stack, and count its elements that were lost."""
    wide = torch.promote_types(weight.dtype, torch.float32)
    factors = to_device(factors.to(wide), weight.device)
    rate, correction, eps, decay = factors.T.reshape(4, -1, *[1] * (weight.ndim - 1))
    root = torch.ones_like(rate) if exp_avg_sq is None else exp_avg_sq.to(wide, copy=True).sqrt_()
    update = last_update(weight, exp_avg, root, rate, correction, eps, decay)
    del root
    norms.read(update.unbind())
    lost = ((weight + update).to(weight.dtype) == weight).logical_and_(update != 0)
    return lost.reshape(len(lost), -1).sum(dim=1, dtype=torch.int32)
