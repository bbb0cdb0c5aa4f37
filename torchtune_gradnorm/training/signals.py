"""SIGTERM, SIGUSR1 and Ctrl-C as requests to save and stop."""

import os
import shlex
import signal
import sys
import threading
from multiprocessing import resource_tracker
from typing import Any

from torchtune_gradnorm.errors import COMMAND_VARIABLE

SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGUSR1", "SIGTERM")]


class StopSignals:
    """The handlers only take note. The training loop decides when to stop."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._earlier_handlers: dict[signal.Signals, Any] = {}

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread() and not self._earlier_handlers:
            self._earlier_handlers = {
                number: signal.signal(number, self._note) for number in SIGNALS
            }

    def close(self) -> None:
        """After a signal they stay, as schedulers repeat theirs while the run is closing."""
        for number, handler in () if self.received else self._earlier_handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _frame: object) -> None:
        if self.received == signal.SIGINT:  # torchrun passes a second Ctrl-C on as SIGTERM.
            os._exit(128 + signal.SIGINT)
        if number == signal.SIGINT and os.environ.get("LOCAL_RANK", "0") == "0":
            # Not through logging, whose lock the interrupted code may hold.
            os.write(2, b"\nFinishing the step and saving. Press Ctrl-C again to leave at once.\n")
        if not self.received or number == signal.SIGINT:
            self.received = signal.Signals(number)


def shield_resource_tracker() -> None:
    """Start multiprocessing's helper process with our signals blocked.

    From Python 3.14 on, a progress bar would start it. A SIGUSR1 to the rank's process group would
    then kill it, and a warning about that would follow the line that says how to resume.
    """
    if os.name == "posix":
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def resume_command(resume_setting: bool | str) -> str:
    command = os.environ.get(COMMAND_VARIABLE)
    if not command and "TORCHELASTIC_RUN_ID" in os.environ:
        command = f"torchrun ... {shlex.join(sys.argv)}"
    command = command or shlex.join(sys.orig_argv)
    return command if resume_setting else f"{command} resume_from_checkpoint=True"
