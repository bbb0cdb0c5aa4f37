"""Choosing the checkpoint that a run resumes from, and clearing the way for the run."""

import dataclasses
import math
from collections.abc import Callable, Collection
from pathlib import Path

from torchtune_gradnorm.errors import CheckpointError
from torchtune_gradnorm.parsing import refusal
from torchtune_gradnorm.training.checkpoint.epoch_state import STATE_FOLDER, EpochCheckpoint
from torchtune_gradnorm.training.checkpoint.folder import OutputFolder
from torchtune_gradnorm.training.checkpoint.step_state import StepCheckpoint, newest_sound
from torchtune_gradnorm.training.progress import Progress
from torchtune_gradnorm.training.world import World

Checkpoint = StepCheckpoint | EpochCheckpoint


def find_checkpoint(
    setting: bool | str,
    folder: OutputFolder,
    world: World,
    named_file: str | None,
    say: Callable[[str], None],
) -> Checkpoint | None:
    """`setting` is `resume_from_checkpoint`, and `named_file` stock's `recipe_checkpoint`."""
    if not setting:
        return None
    step_checkpoint, problems = newest_sound(folder.path, world)
    found = step_checkpoint or EpochCheckpoint.find(folder, named_file)
    if problems and not found:
        raise CheckpointError(
            f"Cannot resume, because {problems[0]}: restore it from a copy, or start a new run "
            "with resume_from_checkpoint=False."
        )
    for problem in problems:
        say(f"warning: {problem}, so an earlier checkpoint is used.")
    if not found and setting != "auto":
        fix = (
            f"the latest run in {folder.path} has no checkpoint (no checkpoints/step_N, and no "
            "recipe_state.pt); start without it, or use auto."
        )
        raise refusal("resume_from_checkpoint", True, fix)
    return found


def progress_after(checkpoint: Checkpoint, folder: OutputFolder) -> Progress:
    """An epoch whose steps are done still counts as open until its weights are exported."""
    manifest = checkpoint.manifest()
    progress = Progress(**manifest["state"]["progress"])
    if (
        progress.batches_done >= manifest.get("steps_per_epoch", math.inf)
        and folder.epoch(progress.epoch).is_dir()
    ):
        return dataclasses.replace(progress, epoch=progress.epoch + 1, batches_done=0)
    return progress


def clear_the_way(
    folder: OutputFolder,
    resumed: Checkpoint | None,
    epoch: int,
    inputs: Collection[Path],
    *,
    delete: bool,
) -> None:
    """On rank zero, set aside all that the run would replace or mix with, except `inputs`."""
    after = resumed.step if isinstance(resumed, StepCheckpoint) else -1
    later = []
    for checkpoint in StepCheckpoint.all_in(folder.path):
        if checkpoint.is_abandoned:
            checkpoint.remove()
        elif checkpoint.step > after:
            later.append(checkpoint.path)
    # State goes first, so that a kill in between leaves none to resume by mistake.
    later += [] if resumed else [folder.path / STATE_FOLDER]
    later += folder.epochs_from(epoch, "dist_epoch") + folder.epochs_from(epoch)
    folder.set_aside([path for path in later if path not in inputs], delete=delete)
