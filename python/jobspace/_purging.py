"""Purges the jobs whose futures were dropped."""

import collections
import contextlib
import itertools
import queue
import threading
import weakref
from collections.abc import Iterable, Iterator

from . import _native
from .errors import Error

# Dropped futures are gathered for this long, so that one request purges many jobs.
PAUSE_SECONDS = 0.5

# For each batch, the indexes of the jobs to purge.
Dropped = dict[_native.Batch, collections.deque[int]]

_threads: "weakref.WeakKeyDictionary[threading.Thread, queue.SimpleQueue[None]]" = weakref.WeakKeyDictionary()


def spans(indexes: Iterable[int]) -> Iterator[tuple[int, int]]:
    """The first and last of each run of consecutive numbers."""
    for _, run in itertools.groupby(enumerate(sorted(indexes)), lambda pair: pair[1] - pair[0]):
        numbers = [index for _, index in run]
        yield numbers[0], numbers[-1]


class Claim:
    """Keeps a finished job on the server for as long as it lives."""

    __slots__ = ("_dropped", "_index", "_owner")

    def __init__(self, owner: "Purger", dropped: collections.deque[int], index: int) -> None:
        self._owner, self._dropped, self._index = owner, dropped, index

    def __del__(self) -> None:
        # This may run inside any code of any thread, so it must take no lock.
        self._dropped.append(self._index)


class Purger:
    """It lives as long as its executor or one of its claims. Then the batches go as a whole, as they do at exit."""

    def __init__(self) -> None:
        self._dropped: Dropped = {}
        self.purged = collections.Counter[_native.Batch]()
        # Unlike an event, this kind of queue may be used by a finalizer.
        self._end: queue.SimpleQueue[None] = queue.SimpleQueue()
        arguments = self._dropped, self.purged, self._end
        thread = threading.Thread(target=_purge, args=arguments, name="jobspace-purger", daemon=True)
        _threads[thread] = self._end
        weakref.finalize(self, self._end.put, None)
        thread.start()

    def add(self, batch: _native.Batch) -> None:
        self._dropped[batch] = collections.deque()

    def claim(self, batch: _native.Batch, index: int) -> Claim:
        return Claim(self, self._dropped[batch] if batch in self._dropped else collections.deque(), index)

    def is_kept(self, batch: _native.Batch) -> bool:
        return batch not in self._dropped

    def keep(self, batch: _native.Batch) -> None:
        self._dropped.pop(batch, None)
        self.purged.pop(batch, None)

    def stop(self) -> None:
        """Purges nothing more."""
        self._dropped.clear()
        self._end.put(None)


def _purge(dropped: Dropped, purged: collections.Counter[_native.Batch], end: "queue.SimpleQueue[None]") -> None:
    while True:
        with contextlib.suppress(queue.Empty):
            end.get(timeout=PAUSE_SECONDS)
            break
        for batch, indexes in list(dropped.items()):
            for span in spans([indexes.popleft() for _ in range(len(indexes))]):
                # What cannot be purged now goes with its batch.
                with contextlib.suppress(Error):
                    if batch in dropped and end.empty():
                        purged[batch] += batch.change("purge", span)
    for batch in list(dropped):
        with contextlib.suppress(Error):
            batch.change("purge", None)


def at_exit(seconds: float) -> None:
    """All futures end with the process. If the server does not answer in time, its retention removes their jobs."""
    for thread, end in list(_threads.items()):
        end.put(None)
        thread.join(seconds)
