"""From the command line to a `Run`, and from our errors to one line."""

import inspect
import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from torch.distributed.elastic.multiprocessing.errors import get_error_handler
from tqdm.contrib.logging import logging_redirect_tqdm

from torchtune_gradnorm.errors import GradnormError, Interrupted
from torchtune_gradnorm.training.config.file import read_config
from torchtune_gradnorm.training.config.spelling import unused_keys
from torchtune_gradnorm.training.run import Run
from torchtune_gradnorm.training.signals import shield_resource_tracker


def recipe(train: Callable[[Any], None], run_class: type[Run] = Run) -> Callable[[], None]:
    """Turn `train(run)` into a recipe's `main()`, which reads the config from the command line."""

    def main() -> None:
        logger = logging.getLogger("torchtune_gradnorm")
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        try:
            shield_resource_tracker()
            with logging_redirect_tqdm([logger]), run_class(read_config(), train.__name__) as run:
                source = Path(inspect.getfile(train)).read_text(encoding="utf-8")
                if unused := unused_keys(run.cfg, run.known_keys, source):
                    run.say(f"warning: this recipe does not use {', '.join(unused)}.")
                train(run)
        except KeyboardInterrupt:
            _exit(Interrupted("Stopped by Ctrl-C, with nothing new to save.", "SIGINT"))
        except GradnormError as error:
            _exit(error)

    return main


def _exit(error: GradnormError) -> NoReturn:
    is_launched = bool(os.environ.get("TORCHELASTIC_ERROR_FILE"))
    if is_launched:
        get_error_handler().record_exception(error)  # The launcher prints it, once.
    if isinstance(error, Interrupted):
        # A launcher that got the signal itself reads no error file.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(error, file=sys.stderr, flush=True)
        sys.exit(128 + signal.Signals[error.signal])
    sys.exit(1 if is_launched else f"error: {error}")
