"""Where records are stored, and the version that they carry."""

from collections.abc import Mapping
from typing import Any

from torchtune_gradnorm.errors import RecordsError

FORMAT = 1
FOLDER = "gradnorm"


def check_format(stored: Mapping[str, Any], source: object, newest: int = FORMAT) -> None:
    version = stored.get("format")
    if not isinstance(version, int):
        raise RecordsError(f"{source} has no format version: torchtune-gradnorm did not write it.")
    if version > newest:
        raise RecordsError(
            f"{source} has format version {version}, and this release reads up to {newest}: "
            "upgrade torchtune-gradnorm."
        )
