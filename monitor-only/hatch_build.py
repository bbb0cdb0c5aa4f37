"""Takes the package from the folder above. A symbolic link would not survive Git on Windows."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "torchtune_gradnorm"


class SharedSource(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        is_sdist = Path(self.root, PACKAGE).is_dir()  # It holds a copy of its own.
        if version != "editable" and not is_sdist:
            build_data["force_include"][str(Path(self.root).parent / PACKAGE)] = PACKAGE
