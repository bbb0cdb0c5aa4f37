"""Loading and saving through the config's checkpointer."""

from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torchtune import training

from torchtune_gradnorm.parsing import refusal
from torchtune_gradnorm.training import components
from torchtune_gradnorm.training.checkpoint_folder import OUR_STATE, SHARDS
from torchtune_gradnorm.training.run import Run
from torchtune_gradnorm.training.trainer import Trainer


def open_checkpointer(run: Run, key: str, section: Any) -> Any:
    source = section.get("checkpoint_dir") if isinstance(section, DictConfig) else None
    written = map(run.folder.epoch, range(run.first_epoch, run.settings.epochs))
    if source and Path(source).resolve() in written:
        fix = "this run would save over these weights; choose another output_dir."
        raise refusal(f"{key}.checkpoint_dir", source, fix)
    return components.build(key, section)


class Checkpoints:
    """On a resumed run it finds the last checkpoint's files itself."""

    def __init__(self, run: Run) -> None:
        self._run = run
        section: Any = run.cfg.get("checkpointer") or DictConfig({})
        changes: dict[str, Any] = {"output_dir": str(run.folder.staging)}
        self._adapter_file: Path | None = None
        if run.saved and training.MODEL_KEY not in run.saved:
            epoch = run.folder.epoch(run.first_epoch - 1)
            adapter = section.get("adapter_checkpoint")
            # An earlier run's adapter may lie there too, so our state says if one is meant.
            has_adapter = (epoch / "adapter_model.pt").is_file()
            if run.saved.get(OUR_STATE, {}).get("has_adapter", adapter or has_adapter):
                [self._adapter_file] = self._files(
                    "adapter_checkpoint", [adapter or ""], epoch, "adapter_model.pt"
                )
            else:
                named = section.get("checkpoint_files")
                named = list(named) if isinstance(named, ListConfig) else []
                files = self._files("checkpoint_files", named, epoch, SHARDS)
                changes["checkpoint_files"] = list(map(str, files))
        resolved: Any = OmegaConf.to_container(section, resolve=True)
        self._checkpointer = open_checkpointer(run, "checkpointer", DictConfig(resolved | changes))
        written = map(run.folder.epoch, range(run.first_epoch, run.settings.epochs))
        if taken := next((folder for folder in written if folder.exists()), None):
            run.say(
                f"warning: this run will save over the earlier weights in {taken}. "
                "To keep them, stop it and choose another output_dir."
            )

    def _files(self, key: str, named: list[str], epoch: Path, pattern: str) -> list[Path]:
        """The `named` files if they are in the output folder, or else those saved for `epoch`."""
        folder = self._run.folder.path
        files = [(folder / name).resolve() for name in named]
        if not (files and all(file.is_file() and folder in file.parents for file in files)):
            files = sorted(epoch.glob(pattern))
        if not files:
            raise refusal("resume_from_checkpoint", True, f"{epoch} has no weights; restore them.")
        if files[0].parent != epoch and files[0].parent.name.startswith("epoch_"):
            fix = f"the recipe state belongs to {epoch.name}; remove this override to resume there."
            raise refusal(f"checkpointer.{key}", named, fix)
        return files

    def _unshared(self, tensor: Tensor) -> Tensor:
        """A copy, unless it came from a GPU and so is one. Step counts may stay on the CPU."""
        from_gpu = self._run.world.device.type != "cpu" and tensor.ndim > 0
        # bitsandbytes' paged states pass for CPU tensors, so `.cpu()` did not copy them.
        return tensor if from_gpu and not getattr(tensor, "is_paged", False) else tensor.clone()

    def load(self) -> dict[str, Any]:
        """The weights to start from, under torchtune's keys `model` and, if any, `adapter`."""
        weights = self._checkpointer.load_checkpoint()
        if training.MODEL_KEY in self._run.saved:
            weights[training.MODEL_KEY] = self._run.saved.pop(training.MODEL_KEY)
        if self._adapter_file:
            adapter = torch.load(self._adapter_file, map_location="cpu", weights_only=True)
            weights[training.ADAPTER_KEY] = adapter
        return weights

    def save(self, epoch: int, weights: dict[str, Any], trainer: Trainer) -> None:
        """Call it on all ranks. Each epoch but the last also saves what a resume needs."""
        run, contents = self._run, dict(weights)
        resumable = epoch + 1 < run.settings.epochs
        if resumable:
            contents |= trainer.state_dict() | {
                training.SEED_KEY: run.seed,
                training.EPOCHS_KEY: epoch + 1,
                training.TOTAL_EPOCHS_KEY: run.settings.epochs,
                training.MAX_STEPS_KEY: run.settings.max_steps_per_epoch,
                training.DATALOADER_KEY: {},  # The order follows from the seed and the epoch.
            }
            contents[OUR_STATE]["has_adapter"] = training.ADAPTER_KEY in weights
        if run.world.is_first:
            in_background = run.settings.enable_async_checkpointing and resumable
            if in_background:
                contents = tree_map_only(Tensor, self._unshared, contents)
            adapter_only = {} if training.MODEL_KEY in contents else {"adapter_only": True}

            def write() -> None:
                self._checkpointer.save_checkpoint(
                    contents, epoch=epoch, intermediate_checkpoint=resumable, **adapter_only
                )

            run.say(f"Saving {run.folder.epoch(epoch)}")
            run.folder.save(write, run_id=str(run.journal.run_id), in_background=in_background)
        run.world.wait_for_all()
