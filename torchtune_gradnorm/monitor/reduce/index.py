"""The parameters of all ranks in one order, which the ranks agree on by name."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor.reduce.devices import CPU, numbers_to_device, to_device
from torchtune_gradnorm.monitor.reduce.ranks import Ranks
from torchtune_gradnorm.monitor.reduce.replicas import Replicas, Sharding, tolerance
from torchtune_gradnorm.monitor.reduce.shards import local_values
from torchtune_gradnorm.monitor.reduce.sums import SQUARES, local_sums

_OTHER_LAYOUTS = (
    "Pass pipeline_group if the ranks hold pipeline stages, or process_group if they train "
    "separate models"
)


class LocalParameter(NamedTuple):
    """A trained parameter, as one rank knows it.

    Attributes:
        name: Its name in the unwrapped model.
        size: Its number of elements, over all shards.
        tensor: The model's parameter, which the noise scale hooks.
        sharding: How this rank holds it.
    """

    name: str
    size: int
    tensor: Tensor
    sharding: Sharding


class _Entry(NamedTuple):
    size: int
    layout: str
    tolerance: float

    @classmethod
    def of(cls, parameter: LocalParameter) -> "_Entry":
        _, size, tensor, sharding = parameter
        layout = f"the shape {list(tensor.shape)}"
        if sharding.mesh:
            layout += f" as {sharding.placements} on a mesh of {list(sharding.mesh.shape)}"
        return cls(size, layout, tolerance([tensor.dtype]))


class ParameterIndex:
    """Row i of every reduced table belongs to `names[i]`, which has `sizes[i]` elements.

    Making one takes several collectives, so it is done only when the parameters change.

    Raises:
        SettingError: On all ranks, if those of one pipeline stage hold different parameters.
    """

    def __init__(self, parameters: Sequence[LocalParameter], ranks: Ranks, stage: int) -> None:
        self._ranks = ranks
        own = {p.name: _Entry.of(p) for p in parameters}
        stages = _entries_by_stage(own, ranks, stage)
        keys = [(number, name) for number, entries in stages.items() for name in entries]
        entries = [stages[number][name] for number, name in keys]
        are_distinct = len({name for _, name in keys}) == len(keys)
        self.names = [name if are_distinct else f"stage_{number}.{name}" for number, name in keys]
        self.sizes = numbers_to_device([entry.size for entry in entries], CPU)

        row_of = {key: row for row, key in enumerate(keys)}
        rows = [row_of[stage, name] for name in own]
        self._rows = None
        if rows != list(range(len(keys))):
            self._rows = numbers_to_device(rows, ranks.device, torch.long)
        self._tags = numbers_to_device([p.sharding.tag for p in parameters], ranks.device)
        counts = numbers_to_device([p.sharding.counts for p in parameters], CPU).view(-1, 3)
        counts = ranks.all_reduce_sum({"counts": self.in_rows(counts)})["counts"]
        self._replicas = Replicas(counts, [entry.tolerance for entry in entries])
        self._has_replicas = bool((self._replicas.copies > 1).any())
        self._maybe_tied = self._equal_weights(parameters, keys) if len(stages) > 1 else []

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
                    f"between them, so they are not replicas. {_OTHER_LAYOUTS}. Otherwise "
                    "average the gradients first, as DDP does, and hold weights that differ by "
                    "rank, such as experts, as DTensors."
                )
            totals = totals[:, :-1] / self._replicas.copies.unsqueeze(1)
        return totals

    def total(self, squares: Tensor) -> float:
        """The sum over all parameters, in which a weight tied across stages counts once."""
        repeats = {
            later
            for first, later in self._maybe_tied
            if math.isclose(squares[first], squares[later], rel_tol=1e-9)
        }
        return float(squares.sum() - squares[list(repeats)].sum() if repeats else squares.sum())

    def _equal_weights(
        self, parameters: Sequence[LocalParameter], keys: Sequence[tuple[int, str]]
    ) -> list[tuple[int, int]]:
        """Pairs of rows on different stages. They are tied if their gradients are equal too."""
        own = local_sums([local_values(p.tensor.detach()) for p in parameters])
        totals = self._ranks.all_reduce_sum({"weights": self.contribution(own)})["weights"]
        squares = self.counted_once(totals, "weight")[:, SQUARES].tolist()
        first_with: dict[tuple[float, str], int] = {}
        pairs = []
        for row, (size, square) in enumerate(zip(self.sizes.tolist(), squares, strict=True)):
            first = first_with.setdefault((size, f"{square:.8e}"), row)
            if keys[first][0] != keys[row][0] and square not in (0, size):  # Not zeros or ones.
                pairs.append((first, row))
        return pairs


def outside_group(parameters: Sequence[LocalParameter], ranks: Ranks) -> str | None:
    """The refusal, if a sum over `ranks` would miss shards that other ranks hold."""
    for mesh, name in {p.sharding.mesh: p.name for p in parameters if p.sharding.mesh}.items():
        if not set(mesh.mesh.flatten().tolist()) <= ranks.members():
            return (
                f"{name} is spread over ranks outside process_group: pass a group of all the "
                "ranks that train this model."
            )
    return None


def _entries_by_stage(
    own: dict[str, _Entry], ranks: Ranks, stage: int
) -> dict[int, dict[str, _Entry]]:
    """Only one rank sends each distinct list, since thousands of ranks may hold the same one."""
    digest = hashlib.sha256(repr(sorted((name, e.layout) for name, e in own.items())).encode())
    holdings = ranks.all_gather_object((stage, digest.hexdigest()))
    is_sender = holdings.index(holdings[ranks.rank]) == ranks.rank
    lists = ranks.all_gather_object(own if is_sender else None)

    stages: dict[int, tuple[int, dict[str, _Entry]]] = {}
    for rank, ((number, _), entries) in enumerate(zip(holdings, lists, strict=True)):
        if entries is not None:
            first_rank, first = stages.setdefault(number, (rank, entries))
            if first_rank != rank:
                difference = _difference(first_rank, first, rank, entries)
                raise SettingError(
                    f"{difference}. {_OTHER_LAYOUTS}. Otherwise freeze, resize and add parameters "
                    "on all ranks alike."
                )
    return {number: stages[number][1] for number in sorted(stages)}


def _difference(a: int, of_a: dict[str, _Entry], b: int, of_b: dict[str, _Entry]) -> str:
    for name in of_a | of_b:
        if name not in of_a or name not in of_b:
            holder, other = (a, b) if name in of_a else (b, a)
            return f"Rank {holder} trains {name}, and rank {other} does not"
    name = next(name for name in of_a if of_a[name].layout != of_b[name].layout)
    return f"{name} has {of_a[name].layout} on rank {a}, and {of_b[name].layout} on rank {b}"
