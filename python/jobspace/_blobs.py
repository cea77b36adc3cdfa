"""Large pieces of calls, which go through the server's file store."""

import collections
import hashlib
import tempfile
import threading
import weakref
from collections.abc import Iterable

from . import _native

# The latest blobs are kept up to this size, since comparing bytes is ten times as fast as hashing them.
RECENT_BYTES = 1 << 30
RECENT_BLOBS = 8
# A larger upload goes through a file, so that it can resume.
ONE_REQUEST = 8 << 20
REMEMBERED_UPLOADS = 100_000


class Blob:
    __slots__ = ("__weakref__", "data", "hash")

    def __init__(self, hash: str, data: bytes) -> None:
        self.hash = hash
        self.data = data


class Blobs:
    """Equal bytes are held once in memory, and sent once."""

    def __init__(self, connection: _native.Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._alive: weakref.WeakValueDictionary[str, Blob] = weakref.WeakValueDictionary()
        self._recent: collections.deque[Blob] = collections.deque(maxlen=RECENT_BLOBS)
        self._uploaded: set[str] = set()

    def of(self, data: bytes | memoryview) -> Blob:
        """Takes a copy, so the caller may change its data afterwards."""
        with self._lock:
            blob = next(
                (blob for blob in self._recent if len(blob.data) == len(data) and blob.data.startswith(data)), None
            )
            if blob is not None:
                self._recent.remove(blob)
            else:
                hash = hashlib.sha256(data).hexdigest()
                blob = self._alive.get(hash) or self._alive.setdefault(hash, Blob(hash, bytes(data)))
            self._recent.appendleft(blob)
            while sum(len(blob.data) for blob in self._recent) > RECENT_BYTES:
                self._recent.pop()
            return blob

    def find(self, hash: str) -> Blob | None:
        return self._alive.get(hash)

    def is_uploaded(self, blob: Blob) -> bool:
        return blob.hash in self._uploaded

    def upload(self, blobs: Iterable[Blob], is_checked: bool = False) -> None:
        """The server drops a file that no job needs. `is_checked` asks it again about those that were sent before."""
        wanted = {blob.hash: blob for blob in blobs if is_checked or blob.hash not in self._uploaded}
        for hash in self._connection.missing_files(list(wanted)) if wanted else []:
            data = wanted[hash].data
            if len(data) <= ONE_REQUEST:
                self._connection.put_bytes(data)
                continue
            with tempfile.NamedTemporaryFile() as file:
                file.write(data)
                file.flush()
                self._connection.put_file(file.name, hash)
        if len(self._uploaded) > REMEMBERED_UPLOADS:
            self._uploaded.clear()
        self._uploaded.update(wanted)

    def clear(self) -> None:
        with self._lock:
            self._recent.clear()
