"""The config file and its overrides, as people type them."""

import contextlib
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from torch.utils._pytree import tree_map_only
from torchtune.config._parse import TuneRecipeArgumentParser
from torchtune.config._utils import _merge_yaml_and_cli_args

from torchtune_gradnorm.errors import SettingError, one_line
from torchtune_gradnorm.parsing import is_unset
from torchtune_gradnorm.training.settings import COMPONENT_KEYS

# Elsewhere a quoted number may be a name, such as a dataset's version.
_NUMERIC_SECTIONS = ("model", "teacher_model", "optimizer", "lr_scheduler", "loss", "kd_loss")


def read_config() -> DictConfig:
    try:
        typed = _merge_yaml_and_cli_args(*TuneRecipeArgumentParser().parse_known_args())
        cfg = DictConfig(_tidied(OmegaConf.to_container(typed)))
        OmegaConf.to_container(cfg, resolve=True)
    except FileNotFoundError as error:
        raise SettingError(f"--config {error.filename}: no such file; see `tune ls`.") from error
    except (ValueError, OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise SettingError(f"cannot read the config: {one_line(error)}") from error
    return cfg


def _tidied(typed: Any) -> dict[str, Any]:
    values = tree_map_only(str, _with_home, typed)
    if isinstance(values.get("output_dir"), int | float):
        values["output_dir"] = str(values["output_dir"])
    for key in filter(values.get, _NUMERIC_SECTIONS):
        values[key] = tree_map_only(str, _unquoted, values[key])
    for key in COMPONENT_KEYS:
        # torchtune reads the override `lr_scheduler=null` as `lr_scheduler._component_=null`.
        if isinstance(values.get(key), dict) and is_unset(values[key].get("_component_", True)):
            values[key] = None
    return values


def _with_home(text: str) -> str:
    return str(Path(text).expanduser()) if text.startswith("~/") else text


def _unquoted(text: str) -> str | float:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return text
