"""Where a value that is not finite began, in words."""

from collections.abc import Mapping
from typing import Any


def describe_origin(origin: Mapping[str, Any] | None) -> str | None:
    """One or more sentences without the last full stop, from an incident's `origin`."""
    return None
