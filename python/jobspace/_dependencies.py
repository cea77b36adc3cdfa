"""Holds a call back until the futures among its arguments are done."""

import collections
import functools
import hashlib
import itertools
import weakref
from typing import Any

from . import _native
from ._blobs import Blobs
from ._calls import Call, State
from ._future import Future
from ._pending import Pending


class Dependencies:
    def __init__(self, connection: _native.Connection, pending: Pending, blobs: Blobs) -> None:
        self._connection, self._pending, self._blobs = connection, pending, blobs
        self._numbers = itertools.count(1)
        # Calls whose parents have failed. With recursion in place of this list, a long chain could not fail.
        self._orphans: collections.deque[tuple[Call, BaseException | None]] = collections.deque()
        self._is_failing_orphans = False

    def add(self, call: Call, future: Future[Any]) -> None:
        parents = call.parents
        if not parents:
            self._release(call, future._identity)
        for parent in parents:
            parent.add_done_callback(functools.partial(self._on_parent, weakref.ref(future)))

    def _on_parent(self, child: "weakref.ref[Future[Any]]", parent: Any) -> None:
        future = child()
        if future is None or (call := future._call) is None:
            return
        if parent.cancelled() or parent._stored is None:
            return self._fail(call, None if parent.cancelled() else parent._exception)
        with self._pending.lock:
            call.unfinished_parents -= 1
            if call.unfinished_parents:
                return
        self._release(call, future._identity)

    def _fail(self, call: Call, error: BaseException | None) -> None:
        with self._pending.lock:
            self._orphans.append((call, error))
            if self._is_failing_orphans:
                return
            self._is_failing_orphans = True
        while True:
            with self._pending.lock:
                if not self._orphans:
                    self._is_failing_orphans = False
                    return
                orphan = self._orphans.popleft()
            self._pending.end(*orphan)

    def _release(self, call: Call, identity: str) -> None:
        try:
            call.encode(self._connection, self._blobs)
        except Exception as error:
            return self._pending.end(call, error)
        call.token = identity or str(next(self._numbers))
        if identity and call.parents:
            # A parent that has run again may have another value.
            values = (parent._stored.digest() for parent in call.parents if parent._stored)
            call.token = hashlib.sha256(" ".join((identity, *values)).encode()).hexdigest()[:32]
        with self._pending.lock:
            if call.state is State.WAITING:
                self._pending.push(call)
