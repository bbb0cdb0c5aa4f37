"""Weight, moment and update norms, worked out after the step from the optimizer's own state."""

import itertools
import logging

import torch
from torch import Tensor
from torch.optim import Muon

from torchtune_gradnorm.monitor.names import Layers
from torchtune_gradnorm.monitor.reduce.devices import numbers_to_device, summing_device, to_device
from torchtune_gradnorm.monitor.reduce.index import ParameterIndex
from torchtune_gradnorm.monitor.reduce.ranks import Ranks
from torchtune_gradnorm.monitor.reduce.shards import local_values
from torchtune_gradnorm.monitor.rounding.hooks import rounds_stochastically
from torchtune_gradnorm.monitor.source import OptimizerState
from torchtune_gradnorm.monitor.updates.muon import muon_sums
from torchtune_gradnorm.monitor.updates.rules import Rule, has_rule, moment_key, rule_for
from torchtune_gradnorm.monitor.updates.sums import (
    COLUMNS,
    LOST,
    MOMENT,
    UPDATE,
    WEIGHT,
    norm_sums,
    update_sums,
)

logger = logging.getLogger(__name__)


class UpdateMetrics:
    """The `log_optimizer_metrics` values. What cannot be exact is left out.

    Where only the verdict wants them, and they are not logged, nothing is explained or refused.
    """

    def __init__(self, ranks: Ranks, *, is_logged: bool) -> None:
        self._ranks, self._is_logged = ranks, is_logged
        self._explained: set[str] = set()

    @torch.no_grad()
    def measure(
        self, state: OptimizerState, index: ParameterIndex, layers: Layers
    ) -> dict[str, float]:
        """Call it after the step, on all ranks. One all-reduce and one host sync."""
        sums, unknown = self._local_sums(state)
        parts = {"sums": index.contribution(sums), "unknown": index.in_rows(unknown)}
        totals = self._ranks.all_reduce_sum(parts)
        sums = index.counted_once(totals["sums"], "weight" if self._is_logged else None)
        no_moment, no_update = totals["unknown"].T

        weight, moment, update = (
            layers.pooled(sums[:, c]).sqrt() for c in (WEIGHT, MOMENT, UPDATE)
        )
        ratio = torch.where(update == 0, 0.0, update / weight)
        metrics = layers.named({"l2_norm/param": weight})
        metrics |= layers.named({"l2_norm/moment": moment}, layers.pooled(no_moment) == 0)
        metrics |= layers.named(
            {"l2_norm/update": update, "update_ratio": ratio}, layers.pooled(no_update) == 0
        )
        counted = (no_update == 0) & index.ties.is_counted
        if size := float(index.sizes[counted].sum()):
            metrics["update_lost_fraction"] = float(sums[counted, LOST].sum()) / size
        return metrics

    def _local_sums(self, state: OptimizerState) -> tuple[Tensor, Tensor]:
        """For each weight its sums, and two flags: its moment is unknown, its update is unknown.

        A weight whose update has a rule gets all its sums from one pass. The rest get plain norms.
        """
        row_of = {id(weight): row for row, weight in enumerate(state.weights)}
        stepped = set(map(id, itertools.compress(state.weights, state.stepped)))
        rules: list[Rule] = []
        rule_rows: list[int] = []
        unbiased_rows: list[int] = []  # Rounded stochastically, so that no update is lost.
        muon_rows: dict[int, Tensor] = {}
        moments: dict[int, Tensor | None] = {}
        flags = [0.0] * (2 * len(row_of))
        for optimizer in state.optimizers:
            for group in optimizer.param_groups:
                key = moment_key(optimizer, group)
                is_known = has_rule(optimizer, group, has_gradients=state.has_gradients)
                if not is_known:
                    self._explain(type(optimizer).__name__, has_moment=bool(key))
                ruled = [p for p in group["params"] if id(p) in stepped] if is_known else []
                if type(optimizer) is Muon:
                    muon_rows |= {row_of[id(p)]: muon_sums(p, optimizer, group) for p in ruled}
                elif ruled:
                    rules.append(rule_for(ruled, optimizer, group))
                    rule_rows += [row_of[id(p)] for p in ruled]
                    if rounds_stochastically(optimizer):
                        unbiased_rows += [row_of[id(p)] for p in ruled if p.dtype == torch.bfloat16]
                if key and len(ruled) == len(group["params"]):
                    continue
                for weight in group["params"]:
                    if (row := row_of.get(id(weight))) is not None:
                        flags[2 * row : 2 * row + 2] = not key, not is_known
                        moments[row] = optimizer.state.get(weight, {}).get(key)

        device = summing_device({weight.device for weight in state.weights})
        sums = torch.zeros(len(row_of), COLUMNS, dtype=torch.float64, device=device)
        if rules:
            sums[numbers_to_device(rule_rows, device, torch.long)] = update_sums(rules, device)
        if unbiased_rows:
            sums[:, LOST].index_fill_(0, numbers_to_device(unbiased_rows, device, torch.long), 0)
        for row, own in muon_rows.items():
            sums[row] = to_device(own, device)
        if rows := sorted(set(range(len(row_of))).difference(rule_rows, muon_rows)):
            sums[numbers_to_device(rows, device, torch.long)] = norm_sums(
                [local_values(state.weights[row]) for row in rows],
                [None if (m := moments.get(row)) is None else local_values(m) for row in rows],
                device,
            )
        return sums, numbers_to_device(flags, device).view(-1, 2)

    def _explain(self, optimizer: str, *, has_moment: bool) -> None:
        if self._is_logged and self._ranks.is_rank_zero and optimizer not in self._explained:
            self._explained.add(optimizer)
            logger.warning(
                f"log_optimizer_metrics: the parameters of {optimizer} get no "
                f"{'update' if has_moment else 'moment and update'} metrics, because only a copy "
                "of the weights would give its exact update."
            )
