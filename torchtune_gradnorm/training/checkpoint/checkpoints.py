"""Loading the starting weights and exporting each epoch's, through the config's checkpointer."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torchtune import training

from torchtune_gradnorm.errors import CheckpointError
from torchtune_gradnorm.parsing import refusal
from torchtune_gradnorm.training.checkpoint.checkpointer import load_weights, open_checkpointer
from torchtune_gradnorm.training.checkpoint.epoch_state import EpochCheckpoint
from torchtune_gradnorm.training.checkpoint.files import reading
from torchtune_gradnorm.training.run import Run
from torchtune_gradnorm.training.trainer import Trainer

SHARDS = "model-*-of-*"


class Checkpoints:
    """The config's `checkpointer`. A resumed run needs no change to it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        section: Any = run.cfg.get("checkpointer") or DictConfig({})
        named = section.get("checkpoint_files")
        self._named_files = list(named) if isinstance(named, ListConfig) else []
        changes: dict[str, Any] = {"output_dir": str(run.folder.staging)}
        self._adapter_file: Path | None = None
        self._starts_from_export = False
        resumed = run.resumed
        if isinstance(resumed, EpochCheckpoint) and training.MODEL_KEY not in resumed.contents:
            epoch, adapter = resumed.weights_folder, section.get("adapter_checkpoint")
            # An earlier run's adapter may lie there too, so our state says if one is meant.
            if resumed.ours.get("has_adapter", adapter or (epoch / "adapter_model.pt").is_file()):
                [self._adapter_file] = self._files(
                    "adapter_checkpoint", [adapter or ""], epoch, "adapter_model.pt"
                )
            else:
                files = self._files("checkpoint_files", self._named_files, epoch, SHARDS)
                changes["checkpoint_files"], self._starts_from_export = list(map(str, files)), True
        elif (
            resumed
            and "lora_rank" not in run.cfg[run.model_keys[0]]
            and (files := self._in_output_folder(self._named_files))
        ):
            # Stock's way to resume. The checkpoint then replaces every one of these weights.
            if (epoch := files[0].parent) in run.folder.epochs_from(run.progress.epoch):
                fix = f"the checkpoint is from before {epoch.name}; remove this override."
                raise refusal("checkpointer.checkpoint_files", self._named_files, fix)
            changes["checkpoint_files"], self._starts_from_export = list(map(str, files)), True
        resolved: Any = OmegaConf.to_container(section, resolve=True)
        self._checkpointer = open_checkpointer(run, "checkpointer", DictConfig(resolved | changes))

    def load(self) -> dict[str, Any]:
        """The weights to build the model with. `Trainer` then loads a resumed run's own.

        Returns:
            Whole tensors by name, under torchtune's keys `model` and, if any, `adapter`.
        """
        resumed, weights = self._run.resumed, load_weights(self._checkpointer)
        if not self._starts_from_export:
            self._run.fingerprint.add_weights("checkpointer", weights[training.MODEL_KEY])
        if isinstance(resumed, EpochCheckpoint) and training.MODEL_KEY in resumed.contents:
            weights[training.MODEL_KEY] = resumed.contents[training.MODEL_KEY]
        if self._adapter_file:
            with reading(self._adapter_file):
                adapter = torch.load(self._adapter_file, map_location="cpu", weights_only=True)
            weights[training.ADAPTER_KEY] = adapter
        return weights

    def save(self, epoch: int, weights: dict[str, Any], trainer: Trainer) -> None:
        """Export `epoch_N`, and before each epoch but the last, save resumable state too.

        Call it on all ranks. The host waits for the device, and for the disk unless
        `enable_async_checkpointing` is set.

        Args:
            epoch: The one that has just ended.
            weights: What `full_weights` or `lora_weights` gives.
            trainer: The run's.

        Raises:
            CheckpointError: If the weights are not finite, were never trained, or find no room.
        """
        run, is_last = self._run, epoch + 1 >= self._run.settings.epochs
        if run.progress.epoch < epoch:  # A rollback has gone back to an earlier epoch.
            return
        # A recipe may end an epoch early.
        run.progress.batches_done = max(run.progress.batches_done, trainer.steps_per_epoch)
        run.saver.end_epoch(is_last=is_last)
        in_background = run.settings.enable_async_checkpointing and not is_last
        contents = (
            tree_map_only(Tensor, self._unshared, weights) if in_background else dict(weights)
        )
        write = functools.partial(self._write, contents, epoch)
        run.say(f"Saving {run.folder.epoch(epoch)}")
        run_id = str(run.journal.run_id)
        try:
            run.world.on_rank_zero(
                lambda: run.folder.export(epoch, write, run_id=run_id, in_background=in_background)
            )
        except CheckpointError:
            with contextlib.suppress(CheckpointError):  # So that a resume can export them.
                run.saver.save("failure")
            raise

    def _write(self, contents: dict[str, Any], epoch: int) -> None:
        adapter_only = {} if training.MODEL_KEY in contents else {"adapter_only": True}
        self._checkpointer.save_checkpoint(
            contents, epoch=epoch, intermediate_checkpoint=False, **adapter_only
        )

    def _in_output_folder(self, named: list[str]) -> list[Path]:
        folder = self._run.folder.path
        files = [(folder / name).resolve() for name in named]
        is_export = all(
            f.is_file() and f.parent.parent == folder and f.parent.name.startswith("epoch_")
            for f in files
        )
        return files if is_export else []

    def _files(self, key: str, named: list[str], epoch: Path, pattern: str) -> list[Path]:
        """The `named` files if they are in the output folder, or else those saved for `epoch`."""
        if not (files := self._in_output_folder(named) or sorted(epoch.glob(pattern))):
            raise refusal("resume_from_checkpoint", True, f"{epoch} has no weights; restore them.")
        if files[0].parent != epoch:
            fix = f"the recipe state belongs to {epoch.name}; remove this override to resume there."
            raise refusal(f"checkpointer.{key}", named, fix)
        return files

    def _unshared(self, tensor: Tensor) -> Tensor:
        """A copy, unless it came from a GPU and so is one."""
        return tensor.clone() if self._run.world.device.type == "cpu" else tensor
