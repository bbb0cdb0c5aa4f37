"""From the command line to a `Run`, and from our errors to one line."""

import inspect
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path

from torch.distributed.elastic.multiprocessing.errors import get_error_handler
from tqdm.contrib.logging import logging_redirect_tqdm

from torchtune_gradnorm.errors import GradnormError
from torchtune_gradnorm.training.config_file import read_config
from torchtune_gradnorm.training.run import Run
from torchtune_gradnorm.training.settings import KNOWN_KEYS
from torchtune_gradnorm.training.spelling import unused_keys


def recipe(train: Callable[[Run], None]) -> Callable[[], None]:
    """Turn `train(run)` into a recipe's `main()`."""

    def main() -> None:
        logger = logging.getLogger("torchtune_gradnorm")
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        try:
            with logging_redirect_tqdm([logger]), Run(read_config(), train.__name__) as run:
                source = Path(inspect.getfile(train)).read_text(encoding="utf-8")
                if unused := unused_keys(run.cfg, KNOWN_KEYS, source):
                    run.say(f"warning: this recipe does not use {', '.join(unused)}.")
                train(run)
        except GradnormError as error:
            if os.environ.get("TORCHELASTIC_ERROR_FILE"):
                get_error_handler().record_exception(error)  # The launcher prints it, once.
                sys.exit(1)
            sys.exit(f"error: {error}")

    return main
