"""What `gradnorm attach` does inside its command's processes, and what they tell it."""

import contextlib
import functools
import json
import logging
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torchtune_gradnorm.errors import GradnormError

_VARIABLE = "TORCHTUNE_GRADNORM_ATTACH"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """The monitor's `options`, and a `folder` for the ranks' notes, `trained` and `error`."""

    options: dict[str, str]
    folder: str

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    def write_note(self, name: str, text: str = "") -> None:
        with contextlib.suppress(OSError):  # Another machine has no such folder.
            own = Path(self.folder, f"{name}.{os.getpid()}")
            own.write_text(text, encoding="utf-8")
            own.replace(own.with_name(name))

    def read_note(self, name: str) -> str | None:
        path = Path(self.folder, name)
        return path.read_text(encoding="utf-8") if path.exists() else None


def extend_trainer(module: Any) -> None:
    """Attach as `Trainer.train` begins. Until then the program may still attach by itself."""
    if _VARIABLE not in os.environ:
        return
    request, train = Request(**json.loads(os.environ[_VARIABLE])), module.Trainer.train

    @functools.wraps(train)
    def attach_and_train(trainer: Any, *args: Any, **rest: Any) -> Any:
        from torchtune_gradnorm.hf.callback import attach, callback_of

        request.write_note("trained")
        try:
            if callback_of(trainer):
                _warn_of_unused_options(trainer, request.options)
                return train(trainer, *args, **rest)
            attach(trainer, **request.options)
            trainer._gradnorm_options = request.options
            # `attach` has wrapped `trainer.train`, which this call is already past.
            callback = callback_of(trainer)
            assert callback
            return callback.train(train, trainer, *args, **rest)
        except GradnormError as error:
            request.write_note("error", str(error))
            raise

    module.Trainer.train = attach_and_train


def _warn_of_unused_options(trainer: Any, options: dict[str, str]) -> None:
    if options and not hasattr(trainer, "_gradnorm_options") and trainer.is_world_process_zero():
        logger.warning(
            "warning: the program has attached this Trainer itself, and so it does not get "
            f"gradnorm attach's {', '.join(options)}."
        )
