"""Finds the calls that earlier runs have made under a key."""

import collections
import hashlib
import json
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from . import _native

_TOKEN = re.compile(r" ([0-9a-f]{32})$")


# A job's name, its index, and either its pickled value or, if there is more to it, all of it as JSON.
CallJob = tuple[str, int, bytes | str]


def call_pages(jobs: _native.Jobs, seconds: float = 3600) -> Iterator[list[CallJob]]:
    """A page is empty if nothing has come for this long."""
    return iter(lambda: jobs.next_calls(seconds), None)


def token_of(name: str) -> str:
    """A call's job is named by its function and its token."""
    return name.rpartition(" ")[2]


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
            for job in (job for page in call_pages(batch.jobs(None)) for job in page if _TOKEN.search(job[0])):
                has_unfinished |= self.note(batch, job) is None
            if has_unfinished:
                # This run may not want them, or with other resources. It submits again those that it does want.
                batch.change("cancel_unstarted", None)
                self.unfinished.append((batch, done))

    def note(self, batch: _native.Batch, job: CallJob) -> str | None:
        """Returns the job's outcome."""
        name, index, rest = job
        info = json.loads(rest) if isinstance(rest, str) else {"outcome": "SUCCEEDED"}
        token, outcome = token_of(name), info["outcome"]
        known = self._found.get(token)
        if known and known.outcome == "SUCCEEDED":
            pass
        elif outcome not in ("CANCELLED", "SKIPPED") or info["attempts"]:
            self._found[token] = Found(batch, index, outcome and sys.intern(outcome))
        elif known and known[:2] == (batch, index):
            del self._found[token]
        return None if outcome is None else str(outcome)

    def take(self, token: str) -> Found | None:
        return self._found.pop(token, None)

    def identify(self, digest: bytes) -> str:
        """Equal calls are numbered, so that each stays a call of its own."""
        self._equals[digest] += 1
        return hashlib.sha256(b"%b %d" % (digest, self._equals[digest])).hexdigest()[:32]
