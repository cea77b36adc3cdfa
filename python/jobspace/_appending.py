"""Adds calls to open batches, through outages of the server and the loss of a batch or a file."""

import contextlib
import json
import time
import uuid
from collections.abc import Callable
from typing import TypeVar

from . import _native
from ._blobs import Blobs
from ._calls import Call, describe
from ._programs import LocalServer
from ._settings import Settings
from .errors import Error, warn

T = TypeVar("T")


def through_outage(work: Callable[[], T], local: LocalServer | None) -> T:
    """A local server that has ended does not come back, so that is an error."""
    while True:
        if local:
            local.check()
        try:
            return work()
        except Error as error:
            if not error.is_transient and error.status != 507:
                raise
            warn(f"{error}; still trying")
            time.sleep(5)


class Appender:
    def __init__(self, blobs: Blobs, on_open: Callable[[_native.Batch], None], local: LocalServer | None) -> None:
        self._blobs, self._on_open, self._local = blobs, on_open, local
        self._open: dict[tuple[str, ...], _native.Batch] = {}
        self.batches: list[_native.Batch] = []

    def batch_for(self, settings: Settings) -> _native.Batch:
        if known := self.current(settings):
            return known
        batch = settings.template.open()
        self.batches.append(batch)
        self._on_open(batch)
        return self._open.setdefault(settings.batch_options, batch)

    def current(self, settings: Settings) -> _native.Batch | None:
        return self._open.get(settings.batch_options)

    def leave(self, settings: Settings) -> None:
        """Has the next calls with these settings go to a new batch."""
        self._open.pop(settings.batch_options, None)

    def append(self, calls: list[Call]) -> _native.Batch:
        """Gives each call its batch and index. The calls must have the same batch options."""
        settings, jobs, key = calls[0].settings, describe(calls), uuid.uuid4().hex
        startups = {id(call.startup): call.startup for call in calls}.values()
        blobs = [blob for each in (*startups, *calls) for blob in each.blobs]  # type: ignore[attr-defined]

        def attempt(is_second: bool) -> tuple[_native.Batch, int]:
            self._blobs.upload(blobs, is_checked=is_second)
            for each in {call.settings for call in calls} if is_second else ():
                each.upload_inputs()
            batch = self.batch_for(settings)
            for call in calls:
                call.batch = batch
            return batch, batch.append(key, jobs)

        try:
            batch, last = through_outage(lambda: attempt(False), self._local)
        except Error:
            if self._local:
                self._local.check()
            # The server may have dropped a file, or closed the batch while this machine was asleep.
            self._drop_if_closed(settings)
            batch, last = through_outage(lambda: attempt(True), self._local)
        for index, call in enumerate(calls, last - len(calls) + 1):
            call.index = index
        return batch

    def _drop_if_closed(self, settings: Settings) -> None:
        batch, is_open = self.current(settings), False
        with contextlib.suppress(Error):
            is_open = batch is not None and json.loads(batch.status(None, 0)).get("open", False)
        if not is_open:
            self.leave(settings)

    def close(self) -> None:
        """Closes the batches, and removes those that have stayed empty."""
        for batch in self.batches:
            with contextlib.suppress(Error):
                batch.close()
                if not json.loads(batch.status(None, 0))["jobs"]:
                    batch.change("purge", None)
