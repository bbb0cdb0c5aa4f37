"""Settings as people type them, turned into values or refused by name."""

import math
from collections.abc import Sequence
from typing import Any

from torchtune_gradnorm.errors import SettingError

_UNSET = ("none", "null", "")
_TRUE = ("true", "yes", "on")
_FALSE = ("false", "no", "off")


def refusal(key: str, value: object, fix: str) -> SettingError:
    return SettingError(f"{key}={value!r}: {fix}")


def _word(value: object) -> str:
    return str(value).strip().lower()


def _number(value: Any) -> float:
    """NaN for all that is not a number, so that any range check refuses it."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan


def is_unset(value: object) -> bool:
    return _word(value) in _UNSET


def flag(key: str, value: object) -> bool:
    word = _word(value)
    if word not in (*_TRUE, *_FALSE, "1", "0"):
        raise refusal(key, value, "use True or False.")
    return word in (*_TRUE, "1")


def whole_number(key: str, value: object, least: int = 1) -> int:
    number = _number(value)
    if not (number >= least and number.is_integer()):
        raise refusal(key, value, f"use a whole number, {least} or more.")
    return int(number)


def number(key: str, value: Any, least: float = -math.inf) -> float:
    parsed = _number(value)
    if not (math.isfinite(parsed) and parsed >= least):
        raise refusal(
            key,
            value,
            "use a number" + (f" of {least:g} or more." if math.isfinite(least) else "."),
        )
    return parsed


def fraction(key: str, value: object) -> float:
    if not 0 <= _number(value) <= 1:
        raise refusal(key, value, "use a number from 0 to 1.")
    return _number(value)


def ratio(key: str, value: object) -> float:
    if not 1 < _number(value) < math.inf:
        raise refusal(key, value, "use a number above 1.")
    return _number(value)


def limit(key: str, value: object, off: str = "no clipping") -> float | None:
    """A positive number, infinity included, or None for off."""
    if _word(value) in (*_UNSET, *_FALSE):
        return None
    if not _number(value) > 0:
        raise refusal(key, value, f"use a positive number such as 1.0, or null for {off}.")
    return _number(value)


def choice(key: str, value: object, choices: Sequence[str]) -> str:
    if _word(value) not in choices:
        raise refusal(key, value, f"use one of {', '.join(choices)}.")
    return _word(value)
