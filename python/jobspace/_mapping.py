"""Implements `map` for any number of items in constant memory.

As in the standard executors, the input is read before `map` returns. All but its start waits in a file.
"""

import collections
import concurrent.futures
import contextlib
import io
import itertools
import pickle
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from . import _progress
from ._batch import PROGRESS_SECONDS
from ._blobs import Blob, Blobs
from ._future import Future
from ._packing import Packed
from ._session import Session

# The most calls of a map that are unfinished, and the most results that wait for a slow reader.
WINDOW = 10_000
# The feeder looks at the calls this often.
PAUSE_SECONDS = 0.05
PER_RECORD = 256

# An item's arguments, or why they cannot be pickled.
Item = Packed | Exception
Submit = Callable[[Item, bool], Future[Any]]


class _Spool:
    """Items in a file. Futures and errors stay in memory, and a blob is written once."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._items, self._data = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._places: dict[str, tuple[int, int]] = {}
        self._held: dict[int, Any] = {}
        self._records = self.count = 0

    def _hold(self, value: Any) -> int:
        self._held[self.count] = value
        return self.count

    def _record(self, item: Item) -> Any:
        self.count += 1
        if isinstance(item, Exception) or item.futures:
            return self._hold(item)
        for blob in item.blobs():
            if blob.hash not in self._places:
                self._places[blob.hash] = self._data.tell(), self._data.write(blob.data)
        return *item.for_worker(), item.identity

    def write(self, items: Iterator[Item]) -> None:
        while records := [self._record(item) for item in itertools.islice(items, PER_RECORD)]:
            pickle.dump(records, self._items)
            self._records += 1
        self._items.seek(0)

    def _blob(self, hash: str) -> Blob:
        start, size = self._places[hash]
        self._data.seek(start, io.SEEK_SET)
        return self._blobs.find(hash) or self._blobs.of(self._data.read(size))

    def read(self) -> Iterator[Item]:
        for record in itertools.chain.from_iterable(pickle.load(self._items) for _ in range(self._records)):
            if isinstance(record, int):
                yield self._held.pop(record)
                continue
            pieces, buffers, identity = record
            pieces = [self._blob(piece) if isinstance(piece, str) else piece for piece in pieces]
            yield Packed(pieces, list(map(self._blob, buffers)), [], identity)

    def close(self) -> None:
        self._items.close()
        self._data.close()


class Map:
    def __init__(self, session: Session, submit: Submit, items: Iterator[Item], buffersize: int | None) -> None:
        self._session, self._submit, self._items = session, submit, items
        self._futures = collections.deque(submit(item, False) for item in itertools.islice(items, buffersize or WINDOW))
        self._is_lazy, self._total = buffersize is not None, len(self._futures)
        self._has_more = threading.Condition()
        self._is_feeding = self._is_stopped = self._is_unread = False
        if not self._is_lazy and self._total == WINDOW:
            spool = _Spool(session.blobs)
            spool.write(items)
            self._total += spool.count
            session.pending.count_feeders(1)
            self._is_feeding = True
            threading.Thread(target=self._feed, args=(spool,), name="jobspace-map", daemon=True).start()

    def _may_feed(self, unfinished: "collections.deque[Future[Any]]") -> bool:
        if len(unfinished) >= WINDOW:
            left = [future for future in unfinished if not future.done()]
            unfinished.clear()
            unfinished += left
        if self._is_unread:
            self._futures.clear()
        # Results gather without a limit only behind a slow call, or while `shutdown` waits.
        with contextlib.suppress(IndexError):
            if len(self._futures) >= 2 * WINDOW and self._futures[0].done() and not self._session.pending.is_shut_down:
                return False
        return len(unfinished) < WINDOW

    def _feed(self, spool: _Spool) -> None:
        unfinished, items = collections.deque(self._futures.copy()), spool.read()
        last: Future[Any] | None = None
        try:
            while not self._is_stopped and not self._session.pending.is_cancelled:
                if not self._may_feed(unfinished):
                    time.sleep(PAUSE_SECONDS)
                    continue
                futures = [self._submit(item, True) for item in itertools.islice(items, WINDOW - len(unfinished))]
                if not futures:
                    return
                unfinished += futures
                with self._has_more:
                    self._futures += futures
                    self._has_more.notify()
                del futures
                time.sleep(PAUSE_SECONDS)
            self._cancel(unfinished)
            (last := Future())._set_cancelled()
        except Exception as error:
            (last := Future()).set_exception(error)
        finally:
            spool.close()
            with self._has_more:
                self._futures.extend([last] if last else [])
                self._is_feeding = False
                self._has_more.notify()
            self._session.pending.count_feeders(-1)

    def _cancel(self, futures: Iterable[Future[Any]]) -> None:
        if calls := [call for future in futures if (call := future._call)]:
            self._session.cancel(calls, False)

    def _next(self) -> Future[Any] | None:
        if self._is_lazy and self._futures:
            self._futures.extend(self._submit(item, False) for item in itertools.islice(self._items, 1))
        if not self._futures:
            with self._has_more:
                self._has_more.wait_for(lambda: self._futures or not self._is_feeding)
        return self._futures[0] if self._futures else None

    def _results(self, deadline: float | None, label: str, progress: bool | None) -> Generator[Any]:
        is_interrupted, done, total = False, 0, None if self._is_lazy else self._total
        try:
            with _progress.bar(label, progress) as show:
                while self._next():
                    while not self._futures[0].done():
                        self._wait(deadline)
                        show(done, total)
                    show(done := done + 1, total)
                    yield self._futures.popleft().result()
        except KeyboardInterrupt:
            is_interrupted = True
            raise
        finally:
            # After Ctrl-C, the calls of a key are left for the next run.
            if not (is_interrupted and self._session.has_key):
                self._is_stopped = True
                self._cancel(self._futures.copy())

    def _wait(self, deadline: float | None) -> None:
        """Waits for the next result, but only until the bar is to be drawn again."""
        left = PROGRESS_SECONDS if deadline is None else deadline - time.monotonic()
        if left <= 0:
            raise concurrent.futures.TimeoutError
        with contextlib.suppress(concurrent.futures.TimeoutError):
            concurrent.futures.Future.exception(self._futures[0], min(left, PROGRESS_SECONDS))

    def _drop_results(self) -> None:
        self._is_unread = True

    def results(self, deadline: float | None, label: str, progress: bool | None) -> Generator[Any]:
        results = self._results(deadline, label, progress)
        if self._is_feeding:
            weakref.finalize(results, self._drop_results)
        return results
