"""Where records are stored, and the version and checksums that they carry."""

import zlib
from collections.abc import Mapping
from pathlib import Path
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


def size_and_checksum(file: Path) -> list[int]:
    size = checksum = 0
    with file.open("rb", buffering=0) as stream:
        while block := stream.read(1 << 20):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return [size, checksum]
