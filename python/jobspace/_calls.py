"""A call on its way, and the job descriptions for many of them."""

import binascii
import enum
import hashlib
import itertools
import json
import pickle
from typing import Any

from . import _native
from ._blobs import Blob, Blobs
from ._packing import INLINE_BYTES, Function, Packed
from ._settings import Settings, Startup
from ._worker.values import PROTOCOL


class State(enum.Enum):
    WAITING = "it waits for the futures among its arguments"
    QUEUED = "it has not been sent yet"
    SENDING = "it is being sent"
    SENT = "the server has it"
    DONE = "it is done"


class Call:
    __slots__ = (
        "arguments",
        "batch",
        "blobs",
        "function",
        "hashes",
        "held",
        "index",
        "is_adopted",
        "is_chunk",
        "parents",
        "settings",
        "startup",
        "state",
        "text",
        "token",
        "unfinished_parents",
        "weight",
    )

    def __init__(
        self, settings: Settings, startup: Startup, function: Function, arguments: Packed, is_chunk: bool
    ) -> None:
        self.settings, self.startup, self.function, self.arguments = settings, startup, function, arguments
        self.is_chunk = is_chunk
        self.parents = function.packed.futures + arguments.futures
        self.unfinished_parents = len(self.parents)
        self.state = State.WAITING
        # Tells its job from the others.
        self.token = ""
        self.batch: _native.Batch | None = None
        self.index = 0
        # Its job is one of an earlier run.
        self.is_adopted = False
        self.text = ""
        self.blobs: list[Blob] = []
        # The stored files that it needs.
        self.hashes: tuple[str, ...] = ()
        # Its size in a request, and the memory that it holds until it is sent.
        self.weight = self.held = 0

    def digest(self) -> bytes:
        """A hash of all that it is given, under a key."""
        given = self.settings.identity, self.startup.identity, self.function.packed.identity, self.arguments.identity
        return hashlib.sha256(b"".join((*given, bytes([self.is_chunk])))).digest()[:16]

    def kind(self) -> tuple[Any, ...]:
        """Calls of one kind are one sweep, which is much smaller than a description for each."""
        return self.settings, id(self.startup), self.hashes

    def description_weight(self) -> int:
        return self.settings.weight + 170 * len(self.hashes)

    def _results(self, connection: _native.Connection, blobs: Blobs) -> list[bytes | str]:
        """The pickles of its parents' values, or the names of their files."""
        results: list[bytes | str] = []
        for stored in (parent._stored for parent in self.parents):
            assert stored
            if stored.data is not None:
                results.append(stored.data)
            elif stored.connection is connection:
                results.append(stored.digest())
            else:
                self.blobs.append(blobs.of(stored.read()))
                results.append(self.blobs[-1].hash)
        return results

    def encode(self, connection: _native.Connection, blobs: Blobs) -> None:
        """Makes the text for the worker, once the futures among the arguments have succeeded."""
        function, arguments = self.function, self.arguments
        pieces = arguments.pieces
        is_inline = len(pieces) == 1 and type(pieces[0]) is bytes and not arguments.buffers
        self.blobs = [] if is_inline else arguments.blobs()
        results = self._results(connection, blobs) if self.parents else []
        given = (pieces, []) if is_inline else arguments.for_worker()
        envelope = pickle.dumps((function.for_worker, given, results, self.is_chunk), PROTOCOL)
        if len(envelope) > 2 * INLINE_BYTES:
            self.blobs.append(blobs.of(envelope))
            self.text = "@" + self.blobs[-1].hash
        else:
            self.text = binascii.b2a_base64(envelope, newline=False).decode()
        self.hashes = function.hashes
        if self.blobs or results:
            own = [blob.hash for blob in self.blobs] + [result for result in results if isinstance(result, str)]
            self.hashes = tuple(dict.fromkeys([*self.hashes, *own]))
        self.weight = self.held = len(self.text) + 200
        self.blobs += function.blobs
        for blob in self.blobs:
            self.held += 0 if blobs.is_uploaded(blob) else len(blob.data)

    def release_data(self) -> None:
        """Drops what the server now has."""
        self.function = self.arguments = None  # type: ignore[assignment]
        self.text, self.blobs, self.parents = "", [], []


def describe(calls: list[Call]) -> str:
    jobs = []
    for _, group in itertools.groupby(calls, Call.kind):
        first, *_ = members = list(group)
        hashes = dict.fromkeys([*(blob.hash for blob in first.startup.blobs), *first.hashes])
        cells = [cell for call in members for cell in (f"{call.function.name} {call.token}", call.text)]
        shared = [{"name": f".shared/{hash}", "source": hash} for hash in hashes]
        own = {
            "name": "{#name}",
            "call": "{#call}",
            "arguments": first.startup.arguments,
            "inputs": first.settings.job.get("inputs", []) + shared,
            "sweep": [{"names": ["#name", "#call"], "values": {"list": cells}}],
        }
        jobs.append(first.settings.job | own)
    return json.dumps(jobs)
