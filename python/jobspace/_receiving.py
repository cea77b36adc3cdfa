"""Reads the results of an executor's batches, and completes the futures."""

import concurrent.futures
import contextlib
import json
import logging
import weakref
from typing import Any

from . import _native, _results
from ._appending import through_outage
from ._batch import STALL_SECONDS, Json, Stall
from ._calls import Call, State
from ._earlier import CallJob, Earlier, call_pages, token_of
from ._future import NOT_LOADED, Future
from ._pending import Pending
from ._programs import LocalServer
from ._purging import Purger
from .errors import CallFailed, Error


def _is_done(batch: _native.Batch) -> bool:
    with contextlib.suppress(Error):
        status = json.loads(batch.status(None, 0))
        return bool(status["done"] == status["jobs"])
    return False


class Receiver:
    def __init__(
        self, connection: _native.Connection, pending: Pending, earlier: Earlier | None, local: LocalServer | None
    ) -> None:
        self._connection, self._pending, self._earlier, self._local = connection, pending, earlier, local
        self._files, self._stall = _results.Files(connection), Stall()
        self._own: list[_native.Batch] = []
        # Why no more results are read from a batch.
        self.problems: dict[_native.Batch, Exception] = {}
        self.purger = None if earlier else Purger()
        # The values that are still on the server.
        self.remote_values: weakref.WeakSet[_results.Stored] = weakref.WeakSet()
        for batch, cursor in earlier.unfinished if earlier else ():
            pending.start_thread(self._follow, batch, cursor)

    def add(self, batch: _native.Batch) -> None:
        self._own.append(batch)
        if self.purger:
            self.purger.add(batch)
        self._pending.start_thread(self._follow, batch, 0)

    def remove(self, batch: _native.Batch) -> None:
        self._own.remove(batch)
        self.problems.pop(batch, None)
        if self.purger:
            self.purger.keep(batch)

    def _follow(self, batch: _native.Batch, cursor: int) -> None:
        pending = self._pending
        problem: Exception = CallFailed("its job is gone: it was purged, or the server was restored from a backup")
        try:
            # The calls that had no result at the last pause, though all jobs were DONE.
            missing: set[Call] = set()
            for page in call_pages(batch.results(False, cursor), STALL_SECONDS):
                if pending.is_ended:
                    return
                if page:
                    self.receive(batch, page)
                    missing.clear()
                    continue
                if self._local:
                    self._local.check()
                for call in missing:
                    pending.end(call, problem)
                missing = pending.of(batch, State.SENT)
                if missing and not _is_done(batch):
                    missing.clear()
                    self._stall.explain(batch)
        except Exception as error:
            problem = error
            # A batch whose futures are all dropped may be purged between two requests.
            is_purged = isinstance(error, Error) and error.status == 404
            if self._local and not pending.is_ended and not is_purged:
                self._break(error)
        with pending.lock:
            # A batch that rotation has removed is forgotten.
            if self._earlier or batch in self._own:
                self.problems[batch] = problem
        pending.await_answer(batch)
        for call in pending.of(batch, State.SENT):
            pending.end(call, problem)

    def receive(self, batch: _native.Batch, jobs: list[CallJob]) -> None:
        pending, purger = self._pending, self.purger
        for job in jobs:
            name, index, rest = job
            info = json.loads(rest) if isinstance(rest, str) else None
            if info and info["outcome"] is None:
                continue
            with pending.lock:
                call = pending.by_token.get(token_of(name))
                if call is None or call.batch is not batch:
                    if self._earlier and batch not in self._own:
                        self._earlier.note(batch, job)
                    if purger:
                        purger.claim(batch, index)
                    continue
                if call.is_adopted and info and info["outcome"] == "CANCELLED" and not info["attempts"]:
                    pending.push(call)
                    continue
                future = pending.futures[call]
            future.job_id = f"{batch.number}.{index}"
            if purger:
                future._claim = purger.claim(batch, index)
            try:
                if isinstance(rest, bytes):
                    self._succeed(call, future, _results.Stored(self._connection, rest))
                else:
                    self._deliver(call, future, info or {})
            except Exception as error:
                # The jobs stay on the server, since something of one could not be read or saved.
                if purger:
                    purger.keep(batch)
                pending.end(call, error)

    def _deliver(self, call: Call, future: Future[Any], job: Json) -> None:
        connection, files, pending = self._connection, job["files"], self._pending
        if job["stdout"] or job["stderr"]:
            future.stdout = through_outage(lambda: _results.printed(connection, job, "stdout"), self._local)
            future.stderr = through_outage(lambda: _results.printed(connection, job, "stderr"), self._local)
        if len(files) > (_results.ANSWER in files):
            future.folder = through_outage(lambda: self._files.save(job), self._local)
        stored = _results.Stored.of(connection, files)
        if job["outcome"] == "CANCELLED":
            return pending.end(call, None)
        if job["outcome"] != "SUCCEEDED" or stored is None or job["exit_code"]:
            failure, is_fatal = through_outage(lambda: _results.failure(job, stored, future.stderr), self._local)
            if is_fatal and not pending.broken:
                logging.getLogger(concurrent.futures.__name__).critical("Exception in initializer:", exc_info=failure)
            return self._break(failure) if is_fatal else pending.end(call, failure)
        self._succeed(call, future, stored)

    def _succeed(self, call: Call, future: Future[Any], stored: _results.Stored) -> None:
        pending = self._pending
        if stored.data is None:
            self.remote_values.add(stored)
        value, error = (NOT_LOADED, None) if stored.data is None else stored.outcome()
        if pending.take(call):
            try:
                future._stored = stored
                future.set_result(value) if error is None else future.set_exception(error)
            finally:
                pending.forget(call)

    def _break(self, error: BaseException) -> None:
        """Fails all calls, and any later ones."""
        pending = self._pending
        with pending.lock:
            pending.broken = pending.broken or error
        for batch in list(self._own) if not self._local else ():
            with contextlib.suppress(Error):
                batch.change("cancel", None)
        for call in pending.calls():
            pending.end(call, pending.broken_error())
