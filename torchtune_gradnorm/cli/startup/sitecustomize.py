"""`gradnorm attach` puts this folder on its command's PYTHONPATH, and Python runs this at start-up.

It runs in every Python below that command, so it imports nothing heavy until a Trainer does.
"""

import sys
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

_FOLDER = Path(__file__).parent
_PACKAGE = _FOLDER.parent.parent


def _load_package() -> None:
    """The command may run in another environment than `gradnorm`, as it does under pipx."""
    if _PACKAGE.name not in sys.modules:
        spec = spec_from_file_location(_PACKAGE.name, _PACKAGE / "__init__.py")
        assert spec and spec.loader
        sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


def _attach_to_trainers(module: object) -> None:
    from torchtune_gradnorm.cli.attached import extend_trainer

    extend_trainer(module)


def _run_the_shadowed_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry) != _FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        if find_spec(__name__):
            __import__(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


_load_package()
from torchtune_gradnorm.after_import import after_import  # noqa: E402

after_import("transformers.trainer", _attach_to_trainers)
_run_the_shadowed_sitecustomize()
