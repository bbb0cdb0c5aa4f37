"""The config file and its overrides, as people type them."""

import argparse
import contextlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from torchtune.config._parse import TuneRecipeArgumentParser
from torchtune.config._utils import _merge_yaml_and_cli_args

from torchtune_gradnorm.errors import SettingError, one_line
from torchtune_gradnorm.parsing import is_unset
from torchtune_gradnorm.training.config import components
from torchtune_gradnorm.training.config.settings import COMPONENT_KEYS

# Here a quoted number is a number even if no annotation says so. Elsewhere it may be a name.
_NUMERIC_SECTIONS = ("model", "teacher_model", "optimizer", "lr_scheduler", "loss", "kd_loss")
_PROSE_KEY = re.compile(r"(.*_)?(prompt|template|text|notes|description)")  # Never a path.


def read_config() -> DictConfig:
    try:
        arguments, overrides = TuneRecipeArgumentParser().parse_known_args()
        values: Any = OmegaConf.to_container(_merge_yaml_and_cli_args(arguments, overrides))
        cfg = DictConfig(_tidied(values, _as_typed(overrides), ()))
        OmegaConf.to_container(cfg, resolve=True)
    except FileNotFoundError as error:
        raise SettingError(f"--config {error.filename}: no such file; see `tune ls`.") from error
    except (ValueError, OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise SettingError(f"cannot read the config: {one_line(error)}") from error
    for key in COMPONENT_KEYS:
        # torchtune reads the override `lr_scheduler=null` as `lr_scheduler._component_=null`.
        if isinstance(cfg.get(key), DictConfig) and is_unset(cfg[key].get("_component_", True)):
            cfg[key] = None
    return cfg


def _as_typed(overrides: list[str]) -> dict[str, str]:
    """Each dotted key's own spelling, before YAML made 1.1 of `1.10` and True of `on`."""

    def leaves(node: Any, path: str) -> Iterator[tuple[str, str]]:
        if isinstance(node, str):
            yield path, node
        elif node:
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                yield from leaves(child, f"{path}.{key}".lstrip("."))

    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--config", type=Path)
    file = parser.parse_known_args()[0].config
    typed = dict(leaves(yaml.load(file.read_bytes(), yaml.BaseLoader), ""))
    for key, _, text in (override.partition("=") for override in overrides):
        if text.startswith(("[", "{", "'", '"', "!")):
            typed |= leaves(yaml.load(text, yaml.BaseLoader), key)
        else:
            typed[key] = text
    return typed


def _tidied(
    value: Any, typed: dict[str, str], path: tuple[Any, ...], kind: type | None = None
) -> Any:
    """`value` as its `kind` wants it: text as it was typed, and a number without quotes."""
    if kind is str and value is not None and not isinstance(value, list):
        value = typed.get(".".join(map(str, path)), value)
    if isinstance(value, dict):
        kinds: dict[Any, type | None] = dict.fromkeys(
            value, float if path and path[0] in _NUMERIC_SECTIONS else None
        )
        kinds |= {key: str for key in value if _is_folder_key(str(key))}
        kinds |= _argument_kinds(str(value["_component_"])) if "_component_" in value else {}
        return {key: _tidied(value[key], typed, (*path, key), kinds[key]) for key in value}
    if isinstance(value, list):
        return [_tidied(child, typed, (*path, at), kind) for at, child in enumerate(value)]
    if not isinstance(value, str):
        return value
    if value.startswith("~/") and not any(_PROSE_KEY.fullmatch(str(key)) for key in path):
        return str(Path(value).expanduser())
    for number in (int, float) if kind is float else ():
        with contextlib.suppress(ValueError):
            return number(value)
    return value


def _is_folder_key(key: str) -> bool:
    return key.endswith("_dir") and key != "overwrite_output_dir"


def _argument_kinds(component: str) -> dict[str, type]:
    """`str`, `float` or `bool` for each argument whose annotation leaves no doubt."""
    try:
        parameters = inspect.signature(components.find("", component)).parameters
    except (SettingError, ValueError, TypeError):  # `refuse_unknown` names the section.
        return {}
    kinds: dict[str, type] = {}
    for name, parameter in parameters.items():
        words = set(
            re.findall(
                r"\b(?:str|Path|int|float|bool|[Dd]ict|Mapping|Any)\b", str(parameter.annotation)
            )
        )
        for kind, allowed in ((str, {"str", "Path"}), (float, {"int", "float"}), (bool, {"bool"})):
            if words and words <= allowed:
                kinds[name] = kind
    return kinds
