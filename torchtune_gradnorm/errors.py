"""The errors that we raise on purpose. Each message is one line with the cause and the fix."""


class GradnormError(Exception):
    """Commands print these as one line, with no traceback."""


class SettingError(GradnormError, ValueError):
    """A setting, or an input that a setting names, that we cannot serve exactly."""


class NonFiniteGradientError(GradnormError, RuntimeError):
    """Training cannot go on. Raised on all ranks at the same step."""


class RecordsError(GradnormError):
    """Stored records or state that cannot be read."""


def one_line(error: Exception) -> str:
    """Another library's message, fit to stand in one of ours."""
    return " ".join(str(error).split())


ONE_LINE_ERRORS = {error.__name__ for error in GradnormError.__subclasses__()}
