"""Writes a call's value or exception as the line that the taker expects."""

import binascii
import contextlib
import copy
import json
import os
import pickle
import traceback
from typing import IO, Any

from .values import PROTOCOL, SCALARS, Pickler, dumps

DATA = ".answer.data"
# In Base64 and beside a reason, this much fits into a line of 8 KiB.
INLINE_BYTES = 4096
REASON_CHARACTERS = 200


class _Sink:
    """Holds a pickle in memory while it is small, and then in the call's folder."""

    def __init__(self, folder: str) -> None:
        self.path = f"{folder}/{DATA}"
        self.small = b""
        self.file: IO[bytes] | None = None

    def write(self, data: Any) -> None:
        if self.file is None and len(self.small) + memoryview(data).nbytes <= INLINE_BYTES:
            self.small += bytes(data)
            return
        if self.file is None:
            self.file = open(self.path, "wb")  # noqa: SIM115
            self.file.write(self.small)
        self.file.write(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


def _store(value: Any, folder: str) -> bytes:
    """Returns the value's pickle in Base64, or nothing if that is in the file."""
    if type(value) in (type(None), bool, float) or (type(value) is int and value.bit_length() < 64):
        return binascii.b2a_base64(pickle.dumps(value, PROTOCOL), newline=False)
    sink = _Sink(folder)
    try:
        if type(value) in SCALARS:
            pickle.dump(value, sink, PROTOCOL)
        else:
            Pickler(sink).dump(value)
        if sink.file is None:
            return binascii.b2a_base64(sink.small, newline=False)
        sink.file.close()
        return b""
    except BaseException:
        if sink.file is not None:
            os.remove(sink.path)
            with contextlib.suppress(OSError):
                sink.file.close()
        raise


def of_value(value: Any, folder: str) -> bytes:
    return b'{"pickle":"%b"}\n' % _store(value, folder)


def _or_repr(value: Any) -> Any:
    try:
        dumps(value)
    except Exception:
        return repr(value)
    return value


def _pickled(error: BaseException) -> bytes | None:
    """An exception that holds something like a lock or a socket keeps its type, and gets text in its place."""
    with contextlib.suppress(Exception):
        return dumps(error)
    with contextlib.suppress(Exception):
        error.args = tuple(map(_or_repr, error.args))
        vars(error).update({name: _or_repr(value) for name, value in copy.copy(vars(error)).items()})
        # With tblib installed the traceback is pickled too, and a deep one cannot be.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        return dumps(error)
    return None


def of_error(error: BaseException, folder: str, is_fatal: bool = False) -> bytes:
    """`is_fatal` says that the initializer has raised it."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    summary = next(line for line in traceback.format_exception_only(error) if not line.startswith(" "))
    reason = summary.strip()[:REASON_CHARACTERS].encode(errors="replace").decode()
    stored = _store((_pickled(error), text, is_fatal), folder)
    return json.dumps({"error": reason, "pickle": stored.decode()}, separators=(",", ":")).encode() + b"\n"
