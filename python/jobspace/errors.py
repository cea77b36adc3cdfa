"""The package's exceptions, and its log."""

import logging

log = logging.getLogger("jobspace")


class Error(Exception):
    """A request was refused, or the server cannot be reached. `status` is the HTTP status of a refusal."""

    def __init__(self, message: str, status: int | None = None, is_transient: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.is_transient = is_transient


class CallFailed(Exception):
    """A call has ended without a value or an exception of its own, as after a crash or at a limit.

    `cause` is the job's, such as `signal`, `time` or `memory`.
    """

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a call has raised. Its text is the traceback in the worker."""


def warn(text: str) -> None:
    """Unless logging is configured, this goes to standard error."""
    log.warning("jobspace: %s", text)
