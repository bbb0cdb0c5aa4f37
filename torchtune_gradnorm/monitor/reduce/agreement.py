"""The ranks tell each other their parameters, and refuse to go on if they are not one model."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor.reduce.parameters import GroupRank, LocalParameter
from torchtune_gradnorm.monitor.reduce.ranks import Ranks, Slot
from torchtune_gradnorm.monitor.reduce.replicas import tolerance

OTHER_LAYOUTS = (
    "Pass pipeline_group if the ranks hold pipeline stages, expert_group and experts if they hold "
    "different experts, or process_group if they train separate models"
)

_Holder = tuple[int, GroupRank | None]  # Ranks that share one must hold the same parameters.


class Key(NamedTuple):
    """What tells a parameter from all others of the model."""

    pipeline_rank: int
    expert_rank: GroupRank | None
    stage: int
    name: str


def key_of(parameter: LocalParameter, pipeline_rank: int) -> Key:
    stage = pipeline_rank if parameter.stage is None else parameter.stage
    return Key(pipeline_rank, parameter.expert_rank, stage, parameter.name)


class Entry(NamedTuple):
    size: int
    layout: str
    tolerance: float
    experts: int

    @classmethod
    def of(cls, parameter: LocalParameter) -> "Entry":
        tensor, sharding, stack = parameter.tensor, parameter.sharding, parameter.stack
        layout = f"the shape {list(tensor.shape)}"
        if sharding.mesh:
            layout += f" as {sharding.placements} on a mesh of {list(sharding.mesh.shape)}"
        if stack:
            layout += f" with {stack.experts} experts"
        return cls(parameter.size, layout, tolerance([tensor.dtype]), stack.experts if stack else 0)


def agree(
    parameters: Sequence[LocalParameter], ranks: Ranks, pipeline_rank: int
) -> tuple[dict[Key, Entry], Slot]:
    """All ranks' parameters in the order of their stages, and this rank's slot in its stage.

    Only one rank sends each distinct list, since thousands of ranks may hold the same one.
    """
    own: dict[_Holder, dict[Key, Entry]] = {(pipeline_rank, None): {}}
    for parameter in parameters:
        entries = own.setdefault((pipeline_rank, parameter.expert_rank), {})
        entries[key_of(parameter, pipeline_rank)] = Entry.of(parameter)
    digests = {holder: _digest(entries) for holder, entries in own.items()}
    pipeline_ranks, holdings = zip(*ranks.all_gather_object((pipeline_rank, digests)), strict=True)
    sent = {holding for earlier in holdings[: ranks.rank] for holding in earlier.items()}
    news = {holder: own[holder] for holder in own if (holder, digests[holder]) not in sent}

    known: dict[_Holder, tuple[int, dict[Key, Entry]]] = {}
    for rank, lists in enumerate(ranks.all_gather_object(news)):
        for holder, entries in lists.items():
            first_rank, first = known.setdefault(holder, (rank, entries))
            if first_rank != rank:
                raise SettingError(
                    f"{_difference(first_rank, first, rank, entries)}. {OTHER_LAYOUTS}. Otherwise "
                    "freeze, resize and add parameters on all ranks alike."
                )
    everything = [item for _, entries in known.values() for item in entries.items()]
    position = pipeline_ranks[: ranks.rank].count(pipeline_rank)
    slot = Slot(position, max(Counter(pipeline_ranks).values()))
    return dict(sorted(everything, key=lambda item: item[0].stage)), slot


def _digest(entries: dict[Key, Entry]) -> str:
    layouts = sorted((key.stage, key.name, entry.layout) for key, entry in entries.items())
    return hashlib.sha256(repr(layouts).encode()).hexdigest()


def _difference(a: int, of_a: dict[Key, Entry], b: int, of_b: dict[Key, Entry]) -> str:
    for key in of_a | of_b:
        if key not in of_a or key not in of_b:
            holder, other = (a, b) if key in of_a else (b, a)
            return f"Rank {holder} trains {key.name}, and rank {other} does not"
    key = next(key for key in of_a if of_a[key].layout != of_b[key].layout)
    return f"{key.name} has {of_a[key].layout} on rank {a}, and {of_b[key].layout} on rank {b}"
