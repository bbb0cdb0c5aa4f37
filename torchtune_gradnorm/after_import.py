"""Extending another library's module in memory, once a program imports it.

This file is loaded as Python starts, so it imports only what the interpreter has already loaded.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def after_import(name: str, extend: "Callable[[ModuleType], None]") -> None:
    """Call `extend` with the submodule `name`, when its own code has run."""
    sys.meta_path.insert(0, _Finder(name, extend))


class _Finder:
    def __init__(self, name: str, extend: "Callable[[ModuleType], None]") -> None:
        self._name, self._extend = name, extend

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_extend(module: "ModuleType") -> None:
                execute(module)
                self._extend(module)

            spec.loader.exec_module = execute_and_extend
        return spec
