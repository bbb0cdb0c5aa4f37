"""Building the config's `_component_` sections, with refusals that name the section."""

import difflib
import inspect
import re
from typing import Any

from omegaconf import DictConfig, ListConfig
from torchtune import config
from torchtune.config._errors import InstantiationError
from torchtune.config._utils import _get_component_from_path

from torchtune_gradnorm.errors import SettingError, one_line
from torchtune_gradnorm.parsing import refusal
from torchtune_gradnorm.training.config.settings import COMPONENT_KEYS

# An error from these is about the config. One from the user's own code needs its traceback.
_LIBRARIES = ("torch.", "torchtune.", "torchao.", "bitsandbytes.", "torchtune_gradnorm.")
_DATASET_BUILDERS = ("torchtune.datasets.", "torchtune_gradnorm.datasets.")
_DATASET_KEY = re.compile(r"(?<![\w./])dataset(?=\.[\w.]+=|\.data_files\b)")


def find(key: str, path: str) -> Any:
    try:
        component = _get_component_from_path(path)
    except (InstantiationError, ValueError) as error:
        raise refusal(key, path, f"install it or correct the name ({one_line(error)})") from error
    if not callable(component):
        raise refusal(key, path, "that is no class or function; give the whole dotted path to one.")
    return component


def refuse_unknown(cfg: DictConfig) -> None:
    """So that a missing package or a wrong keyword shows before the model is loaded, not after."""
    for key in COMPONENT_KEYS:
        section = cfg.get(key)
        for node in section if isinstance(section, ListConfig) else [section]:
            if isinstance(node, DictConfig) and "_component_" in node:
                _refuse_streaming(key, node)
                _refuse_unknown_keywords(key, node)


def _refuse_streaming(key: str, node: DictConfig) -> None:
    if node.get("streaming") and node._component_.startswith(_DATASET_BUILDERS):
        fix = "a stream has no length or row numbers to plan and resume by; remove the key."
        raise refusal(f"{key}.streaming", node.streaming, fix)


def _refuse_unknown_keywords(key: str, node: DictConfig) -> None:
    taken = inspect.signature(find(key, node._component_)).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
        return
    for name in map(str, node):
        if name != "_component_" and name not in taken:
            close = difflib.get_close_matches(name.lower(), taken, n=1, cutoff=0.8)
            meant = "".join(close) or f"one of {', '.join(taken)}"
            fix = f"{node._component_} has no such argument; use {meant}."
            raise refusal(f"{key}.{name}", node[name], fix)


def build(key: str, node: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(node, DictConfig) or "_component_" not in node:
        raise SettingError(f"{key} has no _component_: add {key}._component_=DOTTED.PATH.")
    try:
        return config.instantiate(node, *args, **_csv_as_text(node) | kwargs)
    except (OSError, ValueError, TypeError, ImportError) as error:
        is_ours = isinstance(error, SettingError)
        if is_ours and key == "dataset_val":  # A builder cannot know which section it serves.
            raise SettingError(_DATASET_KEY.sub(key, str(error))) from error
        if is_ours or not (isinstance(error, OSError) or node._component_.startswith(_LIBRARIES)):
            raise
        fix = "Correct that section"
        if isinstance(error, TypeError):
            fix += " (a list goes in brackets)"
        elif key.endswith(("tokenizer", "checkpointer")) and _is_about_missing_file(error):
            fix += ", or run `tune download`"
        raise SettingError(f"{key}: {one_line(error).rstrip('.')}. {fix}.") from error
    except Exception as error:
        if type(error).__module__ != "datasets.exceptions":
            raise
        cause = one_line(error.__cause__ or error).rstrip(".")
        raise SettingError(f"{key}: {cause}. Correct that section or its file.") from error


def _csv_as_text(node: DictConfig) -> dict[str, Any]:
    """pandas would read a column of answers such as 1.50 as numbers, which no message takes."""
    is_csv = node._component_.startswith(_DATASET_BUILDERS) and node.get("source") == "csv"
    if not is_csv or "converters" in node or not isinstance(node.get("column_map"), DictConfig):
        return {}
    return {"converters": dict.fromkeys(node.column_map.values(), str)}


def _is_about_missing_file(error: Exception) -> bool:
    """torchtune's checkpointers raise `ValueError` for one."""
    words = ("No file with name", "not a valid directory", "does not exist")
    return isinstance(error, FileNotFoundError) or any(part in str(error) for part in words)
