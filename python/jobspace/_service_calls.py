"""Appends a service's calls to one open batch, and gives their futures the answers."""

import atexit
import contextlib
import json
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from . import _native
from ._batch import STALL_SECONDS, Job, Json, Stall
from .errors import CallFailed, Error

# The batch is closed once no call has been under way for this long.
IDLE_SECONDS = 10.0
# Retention begins when a batch ends, so under steady calls one is also closed once it is this large and old.
BATCH_CALLS = 1_000
BATCH_SECONDS = 60.0
# How long a program that ends waits for the batch to be closed.
CLOSE_SECONDS = 5.0
# The most in one request.
GROUP_CALLS = 2_000
GROUP_BYTES = 2 << 20


class CallStream:
    def __init__(
        self,
        connection: _native.Connection,
        service: _native.Service,
        template: _native.Template,
        read_answer: Callable[[int, int, str], Json],
        may_overlap: bool,
    ) -> None:
        """`may_overlap` allows the next batch to begin while calls of this one are under way."""
        self._connection, self._service, self._read_answer = connection, service, read_answer
        self._batch = template.open()
        self._may_overlap, self._began, self._calls = may_overlap, time.monotonic(), 0
        self._changed = threading.Condition()
        self._unsent: deque[tuple[_native.Call, Future[Json]]] = deque()
        # By index. An answer may come before the request that has appended its call returns.
        self._waiting: dict[int, Future[Json]] = {}
        self._early: dict[int, tuple[bool, str]] = {}
        self._is_open = True
        self._failure: Exception | None = None
        self._all_sent = threading.Event()
        self._sender = threading.Thread(target=self._send_and_close, daemon=True)
        self._sender.start()
        threading.Thread(target=self._receive, daemon=True).start()
        atexit.register(self._finish)

    def add(self, call: _native.Call) -> "Future[Json] | None":
        """None if the batch takes no more calls."""
        with self._changed:
            if not self._is_open:
                return None
            future: Future[Json] = Future()
            self._unsent.append((call, future))
            self._calls += 1
            if self._may_overlap and self._calls >= BATCH_CALLS and time.monotonic() >= self._began + BATCH_SECONDS:
                self._is_open = False
            if len(self._unsent) == 1:
                self._changed.notify()
            return future

    def _finish(self) -> None:
        """The calls that a program has made go on after its end."""
        with self._changed:
            self._is_open = False
            self._changed.notify()
        self._all_sent.wait()
        # Closing waits through any outage of the server.
        self._sender.join(CLOSE_SECONDS)

    def _next_group(self) -> "list[tuple[_native.Call, Future[Json]]] | None":
        with self._changed:
            while not self._changed.wait_for(lambda: self._unsent or not self._is_open, IDLE_SECONDS):
                self._is_open = bool(self._waiting)
            if not self._unsent:
                return None
            group: list[tuple[_native.Call, Future[Json]]] = []
            size = 0
            while self._unsent and len(group) < GROUP_CALLS and size < GROUP_BYTES:
                group.append(self._unsent.popleft())
                size += group[-1][0].size
        return [(call, future) for call, future in group if future.set_running_or_notify_cancel()]

    def _send(self) -> None:
        while (group := self._next_group()) is not None:
            if not group:
                continue
            try:
                last = self._batch.append(uuid.uuid4().hex, self._service.jobs([call for call, _ in group]))
            except Exception as error:
                for _, future in group:
                    future.set_exception(error)
                continue
            futures = {index: future for index, (_, future) in enumerate(group, last + 1 - len(group))}
            with self._changed:
                self._waiting.update(futures)
                early, self._early = self._early, {}
            self._settle([(index, *result) for index, result in early.items()])

    def _send_and_close(self) -> None:
        try:
            self._send()
        finally:
            self._all_sent.set()
        # If this does not get through, the server closes the batch when its lease runs out.
        with contextlib.suppress(Error):
            self._batch.close()
        atexit.unregister(self._finish)

    def _answer(self, index: int, is_answer: bool, text: str) -> Json:
        if not is_answer:
            job = Job(self._connection, json.loads(text))
            if not job.succeeded:
                said = "".join(job.stderr.splitlines(keepends=True)[-20:])
                raise CallFailed(f"job {job.id}: {job.reason or job.outcome}\n{said}".strip(), job.info["cause"])
            text = job.stdout
        return self._read_answer(self._batch.number, index, text)

    def _settle(self, results: list[tuple[int, bool, str]]) -> None:
        with self._changed:
            known = [(self._waiting.pop(result[0], None), result) for result in results]
            self._early.update((index, (is_answer, text)) for future, (index, is_answer, text) in known if not future)
            failure, lost = self._failure, list(self._waiting.values()) if self._failure else []
            if failure:
                self._waiting.clear()
        for future, result in known:
            if future:
                try:
                    answer = self._answer(*result)
                except Exception as error:
                    future.set_exception(error)
                else:
                    future.set_result(answer)
        for future in lost:
            future.set_exception(failure)

    def _receive(self) -> None:
        stall, results = Stall(), self._batch.results(False, 0)
        failure: Exception = Error(f"batch {self._batch.number} was closed at the server")
        try:
            while (page := results.next_answers(STALL_SECONDS)) is not None:
                if not page and self._waiting:
                    stall.explain(self._batch)
                self._settle(page)
        except Exception as error:
            failure = error
        with self._changed:
            self._failure, self._is_open = failure, False
            self._changed.notify()
        self._settle([])
