"""Reads the archive in which a job's files come back when they are too many to list."""

import json
import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import _native

PIECE_BYTES = 1 << 20


class Member(NamedTuple):
    mode: int
    start: int
    size: int


class Archive:
    """It is unpacked into one temporary file, so that reading each of its members does not unpack it again."""

    def __init__(self, connection: _native.Connection, content: dict[str, Any]) -> None:
        with tempfile.NamedTemporaryFile() as packed, tempfile.NamedTemporaryFile() as unpacked:
            connection.download(json.dumps(content), packed.name)
            listed = connection.unpack(packed.name, unpacked.name)
            self._file = os.dup(unpacked.fileno())
        weakref.finalize(self, os.close, self._file)
        self.members: dict[str, Member] = {}
        start = 0
        for name, mode, size in listed:
            self.members[name] = Member(mode, start, size)
            start += size

    def pieces(self, name: str) -> Iterator[bytes]:
        _, start, size = self.members[name]
        for done in range(0, size, PIECE_BYTES):
            yield os.pread(self._file, min(PIECE_BYTES, size - done), start + done)

    def save(self, name: str, path: os.PathLike[str]) -> None:
        with open(path, "wb") as file:
            file.writelines(self.pieces(name))
