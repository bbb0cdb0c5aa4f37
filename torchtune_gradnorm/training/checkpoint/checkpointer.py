"""The config's checkpointers, which read and write a model's own file format."""

import re
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from torchtune_gradnorm.parsing import refusal
from torchtune_gradnorm.training.checkpoint.files import damaged
from torchtune_gradnorm.training.config import components
from torchtune_gradnorm.training.run import Run


def open_checkpointer(run: Run, key: str, section: Any) -> Any:
    if source := section.get("checkpoint_dir") if isinstance(section, DictConfig) else None:
        written = map(run.folder.epoch, range(run.progress.epoch, run.settings.epochs))
        if Path(source).resolve() in written:
            fix = "this run would save over these weights; choose another output_dir."
            raise refusal(f"{key}.checkpoint_dir", source, fix)
        run.inputs.add(Path(source).resolve())
    return components.build(key, section)


def load_weights(checkpointer: Any) -> dict[str, Any]:
    try:
        return checkpointer.load_checkpoint()
    except ValueError as error:
        if unreadable := re.match(r"Unable to load checkpoint from (.*)\. ", str(error)):
            raise damaged(unreadable[1], error) from error
        raise
