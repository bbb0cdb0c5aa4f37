"""Resuming from an epoch's end, as stock torchtune and our format 1 stored it."""

import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import DTensor, distribute_tensor
from torchtune import training

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.monitor.names import clean_name
from torchtune_gradnorm.parsing import refusal
from torchtune_gradnorm.records.format import check_format
from torchtune_gradnorm.training.checkpoint.files import reading
from torchtune_gradnorm.training.checkpoint.folder import OWNER_FILE, OutputFolder
from torchtune_gradnorm.training.world import World

_OUR_KEY = "gradnorm"
STATE_FOLDER = "recipe_state"
_TELLING_KEYS = {"betas", "momentum", "alpha"}
_NEW_RUN = "or start a new run with resume_from_checkpoint=False."


@dataclasses.dataclass(frozen=True)
class EpochCheckpoint:
    """torchtune's `recipe_state.pt`, which goes with the weights exported at the same time.

    Attributes:
        weights_folder: That epoch's.
        contents: Whole tensors, under torchtune's keys.
    """

    weights_folder: Path
    contents: Mapping[str, Any]

    @classmethod
    def find(cls, folder: OutputFolder, named_file: str | None) -> "EpochCheckpoint | None":
        file = folder.path / (named_file or Path(STATE_FOLDER, "recipe_state.pt"))
        contents = _load(file) if file.is_file() else {}
        # Stock's asynchronous checkpoints are sharded, and hold the weights too.
        sharded = {
            int(path.name.rpartition("_")[2]): path
            for path in folder.epochs_from(contents.get(training.EPOCHS_KEY, 0), "dist_epoch")
            if (path / ".metadata").is_file()
        }
        if sharded and _OUR_KEY not in contents:
            with (
                tempfile.NamedTemporaryFile(dir=folder.path) as whole,
                reading(sharded[max(sharded)]),
            ):
                dcp_to_torch_save(sharded[max(sharded)], whole.name)
                contents = _load(Path(whole.name))
        if not contents:
            return None

        found = cls(folder.epoch(contents[training.EPOCHS_KEY] - 1), contents)
        if ours := found.ours:
            check_format(ours, file)
            owner = found.weights_folder / OWNER_FILE
            if owner.is_file() and owner.read_text() != ours["run_id"]:
                fix = (
                    f"a later run has overwritten the weights in {owner.parent}; start without it."
                )
                raise refusal("resume_from_checkpoint", True, fix)
        return found

    @property
    def ours(self) -> dict[str, Any]:
        """The monitor's state, which stock's checkpoints lack."""
        return self.contents.get(_OUR_KEY, {})

    def manifest(self) -> dict[str, Any]:
        """What a step checkpoint's manifest would say before any model is built."""
        progress = {"epoch": self.contents[training.EPOCHS_KEY], "batches_done": 0}
        kept = {key: self.contents[key] for key in (training.SEED_KEY, training.MAX_STEPS_KEY)}
        return kept | {"fingerprint": {}, "state": {"progress": progress}}

    def load(
        self,
        fresh: Mapping[str, Any],
        parameters: Mapping[str, Any],
        steps_per_epoch: int,
        world: World,
    ) -> dict[str, Any]:
        """A state for `Trainer.load_state_dict`, whose model already has the epoch's weights.

        Args:
            fresh: The new trainer's own state, for all that was not stored.
            parameters: All of the model's, frozen ones too, by name and in order.
        """
        steps = self.contents[training.EPOCHS_KEY] * steps_per_epoch
        if self.ours.get("steps", steps) != steps:
            raise SettingError(
                f"Cannot resume, because the dataset or the global batch changed: the checkpoint "
                f"has {self.ours['steps']} steps, where this run would have {steps}. "
                f"Change it back, {_NEW_RUN}"
            )
        optimizer = _by_name(self.contents[training.OPT_KEY], list(parameters))
        # These checkpoints do not name their optimizer, but its settings tell the families apart.
        if unknown := sorted(
            _TELLING_KEYS & (optimizer["settings"].keys() ^ fresh["optimizer"]["settings"].keys())
        ):
            raise SettingError(
                "Cannot resume, because optimizer._component_ changed: only one of the two has "
                f"{unknown[0]}. Change it back, {_NEW_RUN}"
            )
        optimizer["state"] = {
            name: {
                key: _sharded_like(parameters[name], value, world) for key, value in entry.items()
            }
            for name, entry in optimizer["state"].items()
        }
        return {
            "model": {},
            "optimizer": optimizer,
            "monitor": self.ours or fresh["monitor"] | {"steps": steps},
            "replayer": self.ours or fresh["replayer"],
            "progress": self.manifest()["state"]["progress"],
        }


def _load(file: Path) -> dict[str, Any]:
    with reading(file):
        return torch.load(file, map_location="cpu", weights_only=True)


def _by_name(saved: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Stock keys its state by position or by name, in one optimizer or one a parameter."""
    parts = [(saved, names)]
    if "param_groups" not in saved:
        parts = [(part, [clean_name(name)]) for name, part in saved.items()]
    state = {
        own_names[int(key)] if str(key).isdigit() else key: entry
        for part, own_names in parts
        for key, entry in part["state"].items()
    }
    settings = {k: v for k, v in parts[0][0]["param_groups"][0].items() if k != "params"}
    return {"state": state, "settings": settings}


def _sharded_like(parameter: Any, value: Any, world: World) -> Any:
    if isinstance(value, list):  # Each rank's low-bit shard.
        if len(value) != world.size:
            fix = f"a low-bit optimizer's state cannot be split anew; use {len(value)} ranks."
            raise refusal("resume_from_checkpoint", True, fix)
        own, layout = value[world.ranks.rank], (parameter.device_mesh, parameter.placements)
        return DTensor.from_local(own, *layout, shape=parameter.shape, stride=parameter.stride())
    if isinstance(parameter, DTensor) and getattr(value, "shape", None) == parameter.shape:
        layout = parameter.device_mesh, parameter.placements
        return distribute_tensor(value, *layout, src_data_rank=None)
    return value
