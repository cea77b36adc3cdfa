"""Moves a long-lived executor on to new batches. The server keeps a purged call's arguments until its batch goes."""

import json
import time

from . import _native
from ._appending import Appender
from ._pending import Pending
from ._receiving import Receiver
from ._settings import Settings
from .errors import Error

# A batch takes no more calls once this many of its jobs are purged, and the last new batch is this old.
PURGED_CALLS = 1_000
PAUSE_SECONDS = 60.0
# These concern all jobs of a batch together, so its calls must stay in it.
_BATCH_WIDE = {"--max-fails", "--budget", "--deadline", "--after", "--webhook"}


class Rotation:
    def __init__(self, pending: Pending, appender: Appender, receiver: Receiver) -> None:
        self._pending, self._appender, self._receiver = pending, appender, receiver
        self._began: dict[tuple[str, ...], float] = {}
        # They stay open while a future needs one of their jobs, since retention would purge a closed batch.
        self._earlier: list[_native.Batch] = []

    def before_sending(self, settings: Settings) -> None:
        now, purger, batch = time.monotonic(), self._receiver.purger, self._appender.current(settings)
        if not purger or not batch or now < self._began.setdefault(settings.batch_options, now) + PAUSE_SECONDS:
            return
        # Each batch that a future keeps doubles the size of the next, so that few are open.
        is_large = purger.purged[batch] >= PURGED_CALLS << max(len(self._earlier) - 1, 0)
        # Nothing is purged from a batch with a result that could not be saved, so later calls must not join it.
        if not is_large and not purger.is_kept(batch):
            return
        options = {word.partition("=")[0] for word in settings.batch_options}
        if options & _BATCH_WIDE or ("--max-running" in options and self._pending.has_unfinished(batch)):
            return
        needed = (each for each in self._earlier if not purger.is_kept(each) and not self._remove_if_empty(each))
        self._earlier = [*needed, batch]
        self._appender.leave(settings)
        self._began[settings.batch_options] = now

    def _remove_if_empty(self, batch: _native.Batch) -> bool:
        try:
            if json.loads(batch.status(None, 0))["jobs"]:
                return False
            batch.close()
            batch.change("purge", None)
        except Error as error:
            if error.status != 404:
                return False
        self._appender.batches.remove(batch)
        self._receiver.remove(batch)
        return True
