"""The config's checkpointers, which read and write a model's own file format."""

import re
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from torchtune import training

from torchtune_gradnorm.parsing import refusal
from torchtune_gradnorm.training.checkpoint.files import damaged
from torchtune_gradnorm.training.config import components
from torchtune_gradnorm.training.models.hf_config import HF_CONFIG_KEY, HFConfig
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
    """What the checkpointer loads, with a Hugging Face folder's `config.json` beside it."""
    config = None
    if isinstance(checkpointer, training.FullModelHFCheckpointer):
        config = HFConfig(checkpointer._checkpoint_dir / "config.json", checkpointer._config)
        config.refuse_other_layout(checkpointer._model_type.name)
    try:
        weights = checkpointer.load_checkpoint()
    except Exception as error:
        if unreadable := re.match(r"Unable to load checkpoint from (.*)\. ", str(error)):
            raise damaged(unreadable[1], error) from error
        # torchtune raises a bare `Exception` for a weight whose name it does not know.
        if config and isinstance(error.__cause__ or error, KeyError):
            unknown = re.search(r'unexpected key: "(.*)"', str(error))
            cause = f"has no place for {unknown[1]}" if unknown else f"needs the key {error}"
            raise config.unreadable_as(checkpointer._model_type.name, cause) from error
        raise
    return weights | {HF_CONFIG_KEY: config} if config else weights
