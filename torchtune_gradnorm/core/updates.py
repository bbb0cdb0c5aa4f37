"""Weight, moment and update norms, worked out after the step from the optimizer's own state."""

import itertools
import logging
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchtune_gradnorm.core.layout import Layout
from torchtune_gradnorm.core.ranks import Ranks, sent, summing_device
from torchtune_gradnorm.core.rules import Group, Rule, has_rule, moment_key, rule_for
from torchtune_gradnorm.core.shards import local_values
from torchtune_gradnorm.core.sums import counted_once
from torchtune_gradnorm.core.update_sums import COLUMNS, LOST, WEIGHT, norm_sums, update_sums

logger = logging.getLogger(__name__)


class UpdateMetrics:
    """The `log_optimizer_metrics` values. What cannot be exact is left out, with a reason."""

    def __init__(self, ranks: Ranks, *, in_backward: bool = False) -> None:
        self._ranks, self._in_backward = ranks, in_backward
        self._explained = False

    @torch.no_grad()
    def measure(
        self,
        layout: Layout,
        optimizers: Sequence[Optimizer],
        parameters: Sequence[Tensor],
        stepped: Sequence[bool],
    ) -> dict[str, float]:
        """Call it after the step, on all ranks. It makes one all-reduce and one host read."""
        groups = [(o, group) for o in optimizers for group in o.param_groups]
        has_update = all(has_rule(*pair, in_backward=self._in_backward) for pair in groups)
        has_moment = all(moment_key(*pair) for pair in groups)
        if not (has_update or self._explained or self._ranks.rank):
            self._explained = True
            logger.warning(
                "log_optimizer_metrics: the %s left out, because only a copy of the weights would "
                "give the exact update of %s as it is set up here.",
                "update metrics are" if has_moment else "moment and update metrics are",
                type(optimizers[0]).__name__,
            )

        sums = _local_sums(groups, parameters, stepped if has_update else [], has_moment)
        totals = counted_once(self._ranks.add_up({"sums": sums})["sums"], layout.sizes)

        weight, moment, update = (layout.pooled(totals[:, c]).sqrt() for c in range(WEIGHT, LOST))
        metrics = layout.named({"l2_norm/param": weight})
        if has_moment:
            metrics |= layout.named({"l2_norm/moment": moment})
        if has_update:
            ratio = torch.where(update == 0, 0.0, update / weight)
            metrics |= layout.named({"l2_norm/update": update, "update_ratio": ratio})
            metrics["update_lost_fraction"] = float(totals[:, LOST].sum() / layout.sizes.sum())
        return metrics


def _local_sums(
    groups: Sequence[tuple[Optimizer, Group]],
    parameters: Sequence[Tensor],
    ruled: Sequence[bool],
    has_moment: bool,
) -> Tensor:
    """A `ruled` parameter gets all its sums from one pass. The rest get plain norms."""
    row_of = {id(parameter): row for row, parameter in enumerate(parameters)}
    with_rule = set(map(id, itertools.compress(parameters, ruled)))
    rules: list[Rule] = []
    rule_rows: list[int] = []
    plain: dict[int, tuple[Tensor, Tensor | None]] = {}
    for optimizer, group in groups:
        if own := [parameter for parameter in group["params"] if id(parameter) in with_rule]:
            rules.append(rule_for(own, optimizer, group))
            rule_rows += [row_of[id(parameter)] for parameter in own]
        key = moment_key(optimizer, group) if has_moment else None
        for parameter in group["params"]:
            if id(parameter) not in with_rule and id(parameter) in row_of:
                moment = optimizer.state.get(parameter, {}).get(key)
                plain[row_of[id(parameter)]] = (
                    local_values(parameter),
                    None if moment is None else local_values(moment),
                )

    home = summing_device({parameter.device for parameter in parameters})
    sums = torch.zeros(len(parameters), COLUMNS, dtype=torch.float64, device=home)
    if rules:
        sums[sent(rule_rows, home, torch.long)] = update_sums(rules, home)
    if plain:
        weights, moments = zip(*plain.values(), strict=True)
        sums[sent(list(plain), home, torch.long)] = norm_sums(weights, moments, home)
    return sums
