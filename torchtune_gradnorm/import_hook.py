"""Lets `tune` reach our recipes. `torchtune_gradnorm.pth` imports this in every Python process.

torchtune has no plugin interface, so we wait for two of its modules and extend them in memory.
Until then this file imports only what the interpreter has already loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

_EXTENSIONS = {"torchtune._recipe_registry": "add_recipes", "torchtune._cli.run": "extend_run"}


class _Finder:
    @staticmethod
    def find_spec(name: str, path: "Any" = None, _target: "Any" = None) -> "ModuleSpec | None":
        if name == "torchao" and _is_on():
            _quiet_torchao()
        if name not in _EXTENSIONS or not _is_on():
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_extend(module: "Any") -> None:
            from torchtune_gradnorm.cli import tune

            execute(module)
            getattr(tune, _EXTENSIONS[name])(module)

        spec.loader.exec_module = execute_and_extend
        return spec


def _is_on() -> bool:
    return os.environ.get("TORCHTUNE_GRADNORM", "").strip().lower() not in (
        "0",
        "false",
        "off",
        "no",
    )


def _quiet_torchao() -> None:
    """The torchao that we pin warns, on each rank, about C++ kernels that training never uses."""
    import logging

    logging.getLogger("torchao").addFilter(lambda r: "cpp extensions" not in r.getMessage())


sys.meta_path.insert(0, _Finder())
