"""The errors that we raise on purpose. Each message is one line with the cause and the fix."""

# `tune` puts the command as typed here, so that an interrupted rank can say how to resume.
COMMAND_VARIABLE = "TORCHTUNE_GRADNORM_COMMAND"


class GradnormError(Exception):
    """Commands print these as one line, with no traceback."""


class SettingError(GradnormError, ValueError):
    """A setting, or an input that a setting names, that we cannot serve exactly."""


class NonFiniteGradientError(GradnormError, RuntimeError):
    """Training cannot go on. Raised on all ranks at the same step."""


class DivergenceError(GradnormError, RuntimeError):
    """The loss has diverged, and `on_divergence` says to stop. Raised on all ranks."""


class RecordsError(GradnormError):
    """Stored records or state that cannot be read."""


class CheckpointError(GradnormError):
    """Weights or state that cannot be saved, or that are not worth saving."""


class Interrupted(GradnormError):
    """A signal asked the run to stop, and it has saved its state."""

    def __init__(self, message: str, signal: str) -> None:
        super().__init__(message)
        self.signal = signal


def one_line(error: BaseException) -> str:
    """Another library's message, fit to stand in one of ours."""
    return " ".join(str(error).split())


ONE_LINE_ERRORS = {error.__name__ for error in GradnormError.__subclasses__()}
