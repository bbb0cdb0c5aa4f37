"""`gradnorm attach`: runs a command whose Python processes attach to their Trainers."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from torchtune_gradnorm.cli.attached import Request
from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.records.incident import printable

_STARTUP = Path(__file__).with_name("startup")
_SIGNALS = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")
_SI_KERNEL = 0x80  # Linux's `si_code` for a signal that no process sent.


def run_attached(words: Sequence[str]) -> int:
    """`words` are `KEY=VALUE ... -- COMMAND ...`. It returns the command's exit code."""
    options, command = _split(words)
    if options and find_spec("transformers"):
        with ProcessPoolExecutor(1) as pool:  # We outlive the run, so torch stays out of here.
            pool.submit(_refuse_bad_options, options).result()
    with tempfile.TemporaryDirectory(prefix="gradnorm-") as folder:
        request = Request(options, folder)
        path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
        environment = os.environ | request.as_environment() | {"PYTHONPATH": path}
        try:
            process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            _say(f"error: {command[0]}: {error.strerror}; give a command that can be run.")
            return 127 if isinstance(error, FileNotFoundError) else 126  # As a shell does.
        status = _wait_passing_signals(process)
        if status and (line := request.read_note("error")):
            _say(f"error: {line}")  # After the launcher's traceback.
        elif request.read_note("trained") is None:
            _say(
                "warning: no Hugging Face Trainer trained on this machine, so nothing was "
                "monitored. The command must keep PYTHONPATH, and call Trainer.train()."
            )
    return status if status >= 0 else 128 - status


def _split(words: Sequence[str]) -> tuple[dict[str, str], Sequence[str]]:
    if "--" not in words[:-1]:
        raise SettingError("give the command after --: gradnorm attach [KEY=VALUE ...] -- COMMAND.")
    options = {}
    for word in words[: words.index("--")]:
        key, is_pair, options[key] = word.partition("=")
        if not is_pair:
            raise SettingError(f"{word}: before --, give KEY=VALUE, as in log_layer_norms=True.")
    return options, words[words.index("--") + 1 :]


def _refuse_bad_options(options: Mapping[str, str]) -> None:
    from torchtune_gradnorm.hf.refusals import checked_options

    checked_options(options)


def _wait_passing_signals(process: subprocess.Popen[bytes]) -> int:
    """A terminal sends Ctrl-C to the command as well. A second one would cut its clean-up short."""
    numbers = {getattr(signal, name) for name in _SIGNALS if hasattr(signal, name)}
    from_keys = numbers & {signal.SIGINT, getattr(signal, "SIGQUIT", None)}
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers | {signal.SIGCHLD})
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, it would not wake us.
        while process.poll() is None:
            got = signal.sigwaitinfo(numbers | {signal.SIGCHLD})
            is_key = got.si_signo in from_keys and got.si_code == _SI_KERNEL
            if got.si_signo in numbers and not is_key:
                process.send_signal(got.si_signo)
    else:  # Here the sender cannot be known.
        for number in numbers:
            is_key = number in from_keys and os.isatty(0)
            signal.signal(number, signal.SIG_IGN if is_key else lambda n, _: process.send_signal(n))
    return process.wait()


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)
