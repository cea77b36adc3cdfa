"""Finds the calls that earlier runs have made under a key."""

import collections
import hashlib
import json
import re
from typing import NamedTuple

from . import _native
from ._batch import Json, pages

_TOKEN = re.compile(r" ([0-9a-f]{32})$")


def token_of(job: Json) -> str:
    """A call's job is named by its function and its token."""
    return (job["name"] or "").rpartition(" ")[2]


class Found(NamedTuple):
    batch: _native.Batch
    index: int  # type: ignore[assignment]
    # None while it is not DONE.
    outcome: str | None


class Earlier:
    def __init__(self, connection: _native.Connection, key: str) -> None:
        self._found: dict[str, Found] = {}
        self._equals: collections.Counter[bytes] = collections.Counter()
        # The batches with calls that still run, each with a cursor that lies before their results.
        self.unfinished: list[tuple[_native.Batch, int]] = []
        for batch in connection.batches(key):
            done, has_unfinished = json.loads(batch.status(None, 0))["done"], False
            for job in (job for page in pages(batch.jobs(None)) for job in page if _TOKEN.search(job["name"] or "")):
                self.note(batch, job)
                has_unfinished |= job["outcome"] is None
            if has_unfinished:
                # This run may not want them, or with other resources. It submits again those that it does want.
                batch.change("cancel_unstarted", None)
                self.unfinished.append((batch, done))

    def note(self, batch: _native.Batch, job: Json) -> None:
        token = token_of(job)
        known = self._found.get(token)
        if known and known.outcome == "SUCCEEDED":
            return
        if job["outcome"] not in ("CANCELLED", "SKIPPED") or job["attempts"]:
            self._found[token] = Found(batch, job["index"], job["outcome"])
        elif known and known[:2] == (batch, job["index"]):
            del self._found[token]

    def take(self, token: str) -> Found | None:
        return self._found.pop(token, None)

    def identify(self, digest: bytes) -> str:
        """Equal calls are numbered, so that each stays a call of its own."""
        self._equals[digest] += 1
        return hashlib.sha256(b"%b %d" % (digest, self._equals[digest])).hexdigest()[:32]
