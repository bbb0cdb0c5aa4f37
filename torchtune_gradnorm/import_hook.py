"""Lets `tune` reach our recipes. `torchtune_gradnorm.pth` imports this in every Python process.

torchtune has no plugin interface, so we wait for two of its modules and extend them in memory.
Until then this file imports only what the interpreter has already loaded.
"""

import os
import sys

from torchtune_gradnorm.after_import import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

_EXTENSIONS = {"torchtune._recipe_registry": "add_recipes", "torchtune._cli.run": "extend_run"}


def _is_on() -> bool:
    switch = os.environ.get("TORCHTUNE_GRADNORM", "").strip().lower()
    return switch not in ("0", "false", "off", "no")


def _extend(module: "ModuleType") -> None:
    if _is_on():
        from torchtune_gradnorm.cli import tune

        getattr(tune, _EXTENSIONS[module.__name__])(module)


class _QuietTorchao:
    """The torchao that we pin warns, on each rank, about C++ kernels that training never uses."""

    @staticmethod
    def find_spec(name: str, _path: object = None, _target: object = None) -> None:
        if name == "torchao" and _is_on():
            import logging

            logging.getLogger(name).addFilter(lambda r: "cpp extensions" not in r.getMessage())


sys.meta_path.insert(0, _QuietTorchao())
for _name in _EXTENSIONS:
    after_import(_name, _extend)
