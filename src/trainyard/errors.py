"""Errors that commands report in a single message. Any other exception is a bug and keeps its traceback."""


class TrainyardError(Exception):
    """An operation failed for a known reason. Commands exit with status 1."""

    exit_code = 1
    #: Whether a retry may succeed.
    retryable = False


class InputError(TrainyardError):
    """The user's input is invalid, so a retry cannot succeed. Commands exit with status 2."""

    exit_code = 2


class CorruptDataError(InputError):
    """A stored file cannot be parsed, or does not match its digest."""


class TransientError(TrainyardError):
    """An external event, such as a signal, an outage or a deleted job, interrupted the operation."""

    retryable = True


class TrainingDivergedError(TrainyardError):
    """Training diverged. The recipe is the cause, so a retry cannot succeed."""
