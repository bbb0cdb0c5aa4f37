"""A trainer's tensors as files, of which each rank writes and reads its own part.

`torch.distributed.checkpoint` stores all tensors that it can split anew for other ranks. The rest
goes into a small file for each rank: step counts, the optimizer's settings, and low-bit states.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from torch.utils.serialization import config as serialization_config

from torchtune_gradnorm.monitor.reduce.ranks import Ranks
from torchtune_gradnorm.monitor.reduce.shards import local_shard
from torchtune_gradnorm.training.checkpoint.files import writing
from torchtune_gradnorm.training.world import gathered

warnings.filterwarnings("ignore", "torch.distributed is disabled", UserWarning)  # One device.


class Shards:
    """This rank's part of a trainer's `model` and `optimizer` state.

    Attributes:
        is_rank_bound: Whether some state cannot be split anew, as low-bit states cannot.
    """

    def __init__(self, model: Mapping[str, Tensor], optimizer: Mapping[str, Any]) -> None:
        self._tensors = {f"model/{name}": weight.detach() for name, weight in model.items()}
        self._rest: dict[str, Any] = {"settings": optimizer["settings"], "state": {}, "local": {}}
        self.is_rank_bound = False
        for name, entry in optimizer["state"].items():
            for key, value in entry.items():
                is_plain = isinstance(value, Tensor) and type(local_shard(value)) is Tensor
                if is_plain and value.ndim and value.shape == model[name].shape:
                    self._tensors[f"optimizer/{name}/{key}"] = value
                elif isinstance(value, DTensor):
                    layout = value.placements, value.shape, value.stride()
                    self._rest["local"][name, key] = value.to_local(), *layout
                    self.is_rank_bound = True
                else:
                    self._rest["state"][name, key] = value
                    self.is_rank_bound |= isinstance(value, Tensor) and not is_plain

    def copy_to_host(self) -> None:
        """So that training can go on while they are written."""
        self._tensors, self._rest = tree_map_only(Tensor, host_copy, (self._tensors, self._rest))

    def write(self, folder: Path, ranks: Ranks) -> None:
        """Call it on all ranks. The files are not yet synced to disk."""

        def write_rest() -> None:
            with writing(folder), _rest_file(folder, ranks.rank).open("wb") as file:
                torch.save(self._rest, file)

        gathered(ranks, write_rest)
        # The manifest's checksums are taken later, while training goes on.
        unchecked = serialization_config.patch("save.compute_crc32", False)  # type: ignore[attr-defined]
        with writing(folder), unchecked:
            writer = dcp.FileSystemWriter(folder, sync_files=False)
            dcp.save(self._tensors, storage_writer=writer, **_group_of(ranks))


def host_copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.device.type == "cpu" else tensor.cpu()


def own_files(folder: Path, rank: int) -> list[Path]:
    shared = [folder / ".metadata"] if rank == 0 else []
    return [*shared, _rest_file(folder, rank), *folder.glob(f"__{rank}_*.distcp")]


def saved_names(folder: Path) -> set[str]:
    keys = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    return {key.removeprefix("model/") for key in keys if key.startswith("model/")}


@torch.no_grad()
def read(
    folder: Path, model: Mapping[str, Any], ranks: Ranks, *, is_rank_bound: bool
) -> dict[str, Any]:
    """Fill `model`'s tensors in place, and return the optimizer's state, sharded as they are."""
    reader = dcp.FileSystemReader(folder)
    state: dict[str, dict[str, Any]] = {name: {} for name in model}
    tensors = {f"model/{name}": weight.detach() for name, weight in model.items()}
    for path, stored in reader.read_metadata().state_dict_metadata.items():
        if path.startswith("optimizer/") and isinstance(stored, TensorStorageMetadata):
            name, _, key = path.removeprefix("optimizer/").rpartition("/")
            tensors[path] = torch.empty_like(model[name], dtype=stored.properties.dtype)
            state[name][key] = tensors[path]
    dcp.load(tensors, storage_reader=reader, **_group_of(ranks))

    file = _rest_file(folder, ranks.rank if is_rank_bound else 0)
    rest = torch.load(file, map_location="cpu", weights_only=True)
    for (name, key), value in rest["state"].items():
        state[name][key] = value
    for (name, key), (local, placements, shape, stride) in rest["local"].items():
        mesh = model[name].device_mesh
        state[name][key] = DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)
    return {
        "state": {name: entry for name, entry in state.items() if entry},
        "settings": rest["settings"],
    }


def _rest_file(folder: Path, rank: int) -> Path:
    return folder / f"rank_{rank}.pt"


def _group_of(ranks: Ranks) -> dict[str, Any]:
    return {"process_group": ranks.groups[0]} if ranks.groups else {"no_dist": True}
