"""Sends all calls that have gathered meanwhile in one request, or gives them the jobs of an earlier run."""

import collections
import contextlib
import functools

from . import _native
from ._appending import Appender, through_outage
from ._calls import Call, State
from ._earlier import CallJob, Earlier, call_pages
from ._pending import Pending
from ._programs import LocalServer
from ._purging import spans
from ._receiving import Receiver
from ._rotation import Rotation
from .errors import Error


def _jobs(batch: _native.Batch, span: tuple[int, int]) -> list[CallJob]:
    return [job for page in call_pages(batch.jobs(span)) for job in page]


class Sender:
    def __init__(
        self,
        pending: Pending,
        appender: Appender,
        receiver: Receiver,
        earlier: Earlier | None,
        local: LocalServer | None,
    ) -> None:
        self._pending, self._appender, self._receiver, self._earlier = pending, appender, receiver, earlier
        self._local, self._rotation = local, Rotation(pending, appender, receiver)

    def run(self) -> None:
        while (calls := self._pending.next_to_send()) is not None:
            if calls:
                self._rotation.before_sending(calls[0].settings)
            self._send(self._adopt(calls, self._earlier) if self._earlier else calls)
            # A call holds the futures among its arguments.
            del calls
            self._pending.note_sent()

    def _mark_sent(self, call: Call, batch: _native.Batch) -> None:
        call.state, call.batch = State.SENT, batch
        self._pending.futures[call].job_id = f"{batch.number}.{call.index}"

    def _send(self, calls: list[Call]) -> None:
        if not calls:
            return
        if self._appender.current(calls[0].settings) in self._receiver.problems:
            self._appender.leave(calls[0].settings)
        try:
            batch = self._appender.append(calls)
        except Exception as error:
            if isinstance(error, Error) and error.status in (None, 400, 413) and len(calls) > 1:
                # Only the call that is at fault is to fail.
                self._send(calls[: len(calls) // 2])
                self._send(calls[len(calls) // 2 :])
            else:
                for call in calls:
                    self._pending.end(call, error)
            return
        with self._pending.lock:
            for call in calls:
                if call.state is State.SENDING:
                    self._mark_sent(call, batch)
                call.release_data()
        # Its reader may have ended just after the check above.
        if problem := self._receiver.problems.get(batch):
            for call in calls:
                self._pending.end(call, problem)

    def _adopt(self, calls: list[Call], earlier: Earlier) -> list[Call]:
        """Returns the calls that must be submitted."""
        new, done = [], collections.defaultdict[_native.Batch, list[Call]](list)
        # Those that run in a batch whose results are no longer read.
        unread: list[tuple[Call, Exception]] = []
        with self._pending.lock:
            for call in calls:
                found = earlier.take(call.token)
                has_failed = found and found.outcome not in (None, "SUCCEEDED")
                if not found or (has_failed and not call.settings.job.get("at_most_once")):
                    new.append(call)
                elif not found.outcome and (problem := self._receiver.problems.get(found.batch)):
                    unread.append((call, problem))
                elif call.state is State.SENDING:
                    call.index, call.is_adopted = found.index, True
                    self._mark_sent(call, found.batch)
                    done[found.batch] += [call] if found.outcome else []
        for call, problem in unread:
            self._pending.end(call, problem)
        for batch, finished in done.items():
            for span in spans(call.index for call in finished):
                with contextlib.suppress(Error):
                    self._receiver.receive(batch, through_outage(functools.partial(_jobs, batch, span), self._local))
            # A job that was retried meanwhile is not DONE, and one that was purged is gone.
            with self._pending.lock:
                for call in finished:
                    if call.state is State.SENT:
                        self._pending.push(call)
        return new
