"""The parameters of all ranks in one order, which the ranks agree on by name."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor.reduce.agreement import OTHER_LAYOUTS, Entry, Key, agree, key_of
from torchtune_gradnorm.monitor.reduce.devices import CPU, numbers_to_device, to_device
from torchtune_gradnorm.monitor.reduce.parameters import LocalParameter
from torchtune_gradnorm.monitor.reduce.ranks import Ranks
from torchtune_gradnorm.monitor.reduce.replicas import Replicas
from torchtune_gradnorm.monitor.reduce.stacks import Stacks
from torchtune_gradnorm.monitor.reduce.ties import Evidence, TiedWeights


class ParameterIndex:
    """Row i of every reduced table belongs to `names[i]`, which has `sizes[i]` elements.

    A name stands twice only for a stack of experts that has a row for each expert rank. Making an
    index takes several collectives, so it is done only when the parameters change.

    Raises:
        SettingError: On all ranks, if those of one pipeline stage hold different parameters.
    """

    def __init__(
        self, parameters: Sequence[LocalParameter], ranks: Ranks, pipeline_rank: int
    ) -> None:
        self._ranks = ranks
        entries, self.slot = agree(parameters, ranks, pipeline_rank)
        sizes = [entry.size for entry in entries.values()]
        self.names, self.sizes = _names(entries), numbers_to_device(sizes, CPU)

        row_of = {key: row for row, key in enumerate(entries)}
        self._own_rows = rows = [row_of[key_of(p, pipeline_rank)] for p in parameters]
        self._rows = None
        if rows != list(range(len(entries))):
            self._rows = numbers_to_device(rows, ranks.device, torch.long)
        self._tags = numbers_to_device([p.sharding.tag for p in parameters], ranks.device)
        counts = numbers_to_device([p.sharding.counts for p in parameters], CPU).view(-1, 3)
        counts = ranks.all_reduce_sum({"counts": self.in_rows(counts)})["counts"]
        self._replicas = Replicas(counts, [entry.tolerance for entry in entries.values()])
        self._has_replicas = bool((self._replicas.copies > 1).any())
        if partial := ((counts[:, 0] - self._replicas.copies).abs() > 1e-6).nonzero().tolist():
            raise SettingError(
                f"The ranks of one stage hold only some shards of {self.names[partial[0][0]]}: "
                "pass a pipeline_group and an expert_group that do not cut through its mesh."
            )

        stacks = {row: p.stack for row, p in zip(rows, parameters, strict=True) if p.stack}
        self.stacks = Stacks([entry.experts for entry in entries.values()], stacks, ranks.device)
        self.ties = TiedWeights([key.stage for key in entries], sizes)

    def in_rows(self, table: Tensor) -> Tensor:
        """From a row for each of this rank's parameters to a row for each name."""
        if self._rows is None:
            return table
        table = to_device(table, self._rows.device)
        return table.new_zeros(len(self.names), *table.shape[1:]).index_copy_(0, self._rows, table)

    def contribution(self, sums: Tensor) -> Tensor:
        """This rank's `sums` for the all-reduce. Replicas are compared on the first column."""
        if self._has_replicas:
            sums = to_device(sums, self._tags.device)
            sums = torch.column_stack([sums, sums[:, 0] * self._tags])
        return self.in_rows(sums)

    def counted_once(self, totals: Tensor, what: str | None) -> Tensor:
        """From the all-reduced `contribution`, the sums over one copy of each parameter.

        Raises:
            SettingError: If replicas differ. `what` names the tensors for the message, and
                with None they are not compared.
        """
        if self._has_replicas:
            if what and (differing := self._replicas.differing(totals[:, 0], totals[:, -1])):
                raise SettingError(
                    f"Several ranks hold {self.names[differing[0]]}, and its {what} differs "
                    f"between them, so they are not replicas. {OTHER_LAYOUTS}. Otherwise "
                    "average the gradients first, as DDP does, and hold split weights as DTensors, "
                    "or under DeepSpeed set their tensor_model_parallel to True."
                )
            totals = totals[:, :-1] / self._replicas.copies.unsqueeze(1)
        return totals

    def without_tied_copies(self, sums: Tensor, evidence: Callable[[], Evidence]) -> Tensor:
        """`sums`, with zero for each later copy of a tied weight. A new tie costs an all-reduce."""

        def fingerprints(rows: set[int]) -> Tensor:
            own = evidence().fingerprints([row in rows for row in self._own_rows])
            totals = self._ranks.all_reduce_sum({"own": self.contribution(own)})["own"]
            return self.counted_once(totals, None)

        self.ties.update(sums, fingerprints)
        return sums.where(self.ties.is_counted, 0) if self.ties.copies else sums


def outside_group(parameters: Sequence[LocalParameter], ranks: Ranks) -> str | None:
    """The refusal, if a sum over `ranks` would miss shards that other ranks hold."""
    for mesh, name in {p.sharding.mesh: p.name for p in parameters if p.sharding.mesh}.items():
        if not set(mesh.mesh.flatten().tolist()) <= ranks.members():
            return (
                f"{name} is spread over ranks outside process_group: pass a group of all the "
                "ranks that train this model."
            )
    return None


def outside_ranks(
    ranks: Ranks, pipeline_group: dist.ProcessGroup | None, expert_group: dist.ProcessGroup | None
) -> str | None:
    """The refusal, if a sum over `ranks` would miss stages or experts."""
    for name, group in {"pipeline_group": pipeline_group, "expert_group": expert_group}.items():
        if group and not set(dist.get_process_group_ranks(group)) <= ranks.members():
            return f"process_group lacks ranks of {name}: pass all ranks that train this model."
    return None


def _names(entries: dict[Key, Entry]) -> list[str]:
    """The parameters' own names, with what it takes to tell stages and expert ranks apart."""
    on_stages = {(key.pipeline_rank, key.stage, key.name) for key in entries}
    are_distinct = len({name for *_, name in on_stages}) == len(on_stages)
    names = [key.name if are_distinct else f"stage_{key.stage}.{key.name}" for key in entries]
    uses = Counter(names)
    return [
        f"{name}.ep_rank_{key.expert_rank.rank}"
        if key.expert_rank and uses[name] > 1 and not entry.experts
        else name
        for name, (key, entry) in zip(names, entries.items(), strict=True)
    ]
