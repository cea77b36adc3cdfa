"""The future of one call."""

import concurrent.futures
import pathlib
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from ._calls import Call
    from ._purging import Claim
    from ._results import Stored
    from ._session import Session

T = TypeVar("T")

# The result of a future whose value is still on the server.
NOT_LOADED: Any = object()


class Future(concurrent.futures.Future[T]):
    """As an argument of another call, it makes that wait, and arrives as its value.

    Once it is done, `stdout` and `stderr` have what the call has printed, and `folder` the files that it wrote.
    """

    stdout = ""
    stderr = ""
    folder: pathlib.Path | None = None
    job_id: str | None = None
    _identity = ""
    _call: "Call | None" = None
    _session: "Session | None" = None
    _stored: "Stored | None" = None
    _claim: "Claim | None" = None

    def cancel(self, *, force: bool = False) -> bool:
        """Cancels the call unless a taker has it. With `force`, a running call is killed."""
        call, session = self._call, self._session
        if call and session and not self.done():
            session.cancel([call], force)
        return self.cancelled()

    def running(self) -> bool:
        """Asks the server whether a taker has the call."""
        call, session = self._call, self._session
        return bool(call and session and session.is_running(call))

    def why(self) -> str | None:
        """Why the call has not started."""
        call, session = self._call, self._session
        return session.why(call) if call and session else None

    def _load(self) -> None:
        if self._result is NOT_LOADED and self._stored:
            value, error = self._stored.outcome()
            with self._condition:
                if self._result is NOT_LOADED:
                    self._result, self._exception = value, error

    def result(self, timeout: float | None = None) -> T:
        try:
            value = super().result(timeout)
            if value is not NOT_LOADED:
                return value
            self._load()
            return super().result()
        finally:
            # An exception's traceback has this frame, and must not keep the future alive.
            del self

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if super().exception(timeout) is None:
            self._load()
        return self._exception

    def _set_cancelled(self) -> None:
        if super().cancel():
            self.set_running_or_notify_cancel()

    def __reduce__(self) -> Any:
        raise TypeError("a future can be given only to a call of a jobspace.Executor")
