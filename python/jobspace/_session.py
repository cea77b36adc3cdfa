"""Joins the parts that take an executor's calls to the server and back, and cancels and ends them."""

import collections
import concurrent.futures
import contextlib
import json
import threading
from collections.abc import Iterable
from typing import Any

from . import _native
from ._appending import Appender
from ._batch import STALL_SECONDS
from ._blobs import Blobs
from ._calls import Call, State
from ._dependencies import Dependencies
from ._earlier import Earlier
from ._future import Future
from ._pending import Pending
from ._programs import LocalServer
from ._purging import spans
from ._receiving import Receiver
from ._results import Stored
from ._sending import Sender
from .errors import Error, warn

# How long Ctrl-C waits for a server.
INTERRUPT_SECONDS = 5


class Session:
    def __init__(self, connection: _native.Connection, key: str | None, local: LocalServer | None) -> None:
        self.connection, self.blobs, self.pending, self._local = connection, Blobs(connection), Pending(), local
        self.has_key = key is not None
        self._earlier = Earlier(connection, key) if key is not None else None
        self._dependencies = Dependencies(connection, self.pending, self.blobs)
        self._receiver = Receiver(connection, self.pending, self._earlier, local)
        self.appender = Appender(self.blobs, self._receiver.add, local)
        self._closed = threading.Event()
        self._is_abandoned = False
        self.pending.start_thread(self._run, Sender(self.pending, self.appender, self._receiver, self._earlier, local))

    def _run(self, sender: Sender) -> None:
        try:
            sender.run()
            self._close()
        finally:
            self._closed.set()

    def _close(self) -> None:
        local, purger, self._receiver.purger = self._local, self._receiver.purger, None
        self.blobs.clear()
        if local is None:
            return self.appender.close()
        if purger:
            purger.stop()
        try:
            if local.is_alive():
                self.appender.close()
            Stored.detach(list(self._receiver.remote_values), local.is_alive())
        finally:
            local.close()

    def check_open(self) -> None:
        if self.pending.broken:
            raise self.pending.broken_error()
        if self.pending.is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def submit(self, call: Call, is_fed: bool = False) -> Future[Any]:
        """`is_fed` says that the call belongs to a map which was accepted earlier."""
        pending = self.pending
        future: Future[Any] = Future()
        if not pending.has_room():
            pending.await_sending(pending.has_room)
        with pending.lock:
            if not is_fed or pending.broken:
                self.check_open()
            if self._earlier:
                future._identity = self._earlier.identify(call.digest())
            future._call, future._session, pending.futures[call] = call, self, future
        self._dependencies.add(call, future)
        return future

    def cancel(self, calls: Iterable[Call], force: bool) -> None:
        """Cancels the calls that have not started, or with `force` all."""
        pending, calls = self.pending, list(calls)
        sent = collections.defaultdict[_native.Batch, dict[int, Call]](dict)
        with pending.lock:
            unsent = [(call, pending.take(call)) for call in calls if call.state in (State.WAITING, State.QUEUED)]
        for call, future in unsent:
            if future:
                future._set_cancelled()
                pending.forget(call)
        with pending.lock:
            pending.await_sending(lambda: all(call.state is not State.SENDING for call in calls))
            for call in calls:
                if call.state is State.SENT and call.batch:
                    call.is_adopted, sent[call.batch][call.index] = False, call
        for batch, by_index in sent.items():
            for first, last in spans(by_index):
                self._cancel_jobs(batch, [by_index[index] for index in range(first, last + 1)], force)

    def _cancel_jobs(self, batch: _native.Batch, calls: list[Call], force: bool) -> None:
        try:
            changed = batch.change("cancel" if force else "cancel_unstarted", (calls[0].index, calls[-1].index))
        except Error as error:
            if error.status == 404 or self.pending.is_ended:
                return
            raise
        # If only some were cancelled, their results tell which.
        for call in calls if changed == len(calls) else ():
            future = self.pending.futures.get(call)
            self.pending.end(call, None)
            concurrent.futures.wait([future] if future and not future.done() else [])

    def is_running(self, call: Call) -> bool:
        with contextlib.suppress(Error):
            if call.state is State.SENT and call.batch:
                return bool(json.loads(call.batch.status((call.index, call.index), 0))["submitted"])
        return False

    def why(self, call: Call) -> str | None:
        if call.state is not State.SENT or not call.batch:
            return None if call.state is State.DONE else call.state.value
        return next((group["reason"] for group in json.loads(call.batch.why((call.index, call.index)))), None)

    def shut_down(self, cancels: bool = False, force: bool = False) -> None:
        self.pending.shut_down()
        if self._local:
            self._local.release_key()
        if cancels:
            self.pending.is_cancelled, calls = True, self.pending.calls()
            # As in the standard executors, the first calls are left to the idle workers.
            if calls and not force:
                self.pending.await_sending(lambda: calls[0].state is not State.QUEUED, STALL_SECONDS)
            self.cancel(calls, force)

    def wait(self) -> None:
        if not self.pending.is_own_thread() and not self._is_abandoned:
            self._closed.wait()

    def interrupt(self) -> None:
        """After Ctrl-C. The calls of a key go on at the server, where the next run finds them."""
        if self._is_abandoned:
            return
        self.pending.is_cancelled = True
        if self.has_key or self._local:
            self.shut_down()
            for call in self.pending.calls():
                self.pending.end(call, None)
        else:
            # The server may be down, and a request waits for it.
            threading.Thread(target=self.shut_down, args=(True, True), name="jobspace", daemon=True).start()
        if self._local:
            return self.wait()
        self._is_abandoned = True
        if not self._closed.wait(INTERRUPT_SECONDS) and not self.has_key:
            warn("the server does not answer, so calls may go on; `space status` lists them")
