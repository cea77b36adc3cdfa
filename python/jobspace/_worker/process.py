"""The worker's own process: its streams, folder and variables."""

import contextlib
import faulthandler
import os
import stat
import sys
from typing import Any

CALLS_STDOUT = 4
VARIABLE_BYTES = 8192


class Process:
    """Moves the protocol's two streams out of the calls' reach."""

    def __init__(self) -> None:
        stdout = 2
        with contextlib.suppress(OSError):
            stdout = CALLS_STDOUT if stat.S_ISFIFO(os.fstat(CALLS_STDOUT).st_mode) else 2
        self.requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        with open(os.devnull) as null:
            os.dup2(null.fileno(), 0)
        os.dup2(stdout, 1)
        self._streams: list[Any] = [sys.stdout, sys.stderr]
        for stream in self._streams:
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
        faulthandler.enable()
        self._id = os.getpid()
        self._variables: dict[str, tuple[bytes, Any]] = {}
        self._c: Any = None
        # Some builds of Python lack ctypes.
        with contextlib.suppress(ImportError):
            import ctypes

            self._c, self._new_buffer = ctypes.PyDLL(None), ctypes.create_string_buffer

    def enter(self, cwd: str, variables: dict[str, str]) -> None:
        os.chdir(cwd)
        variables["PWD"] = cwd
        if self._c is None:
            return os.environ.update(variables)
        # The C library's `setenv` keeps every value for ever, which would add up over millions of calls.
        for name, text in variables.items():
            if name not in self._variables:
                self._variables[name] = name.encode(), self._new_buffer(f"{name}=".encode(), VARIABLE_BYTES)
                self._c.putenv(self._variables[name][1])
            (key, buffer), value = self._variables[name], text.encode()
            buffer.value, os.environ._data[key] = b"%b=%b" % (key, value), value  # type: ignore[attr-defined]

    def reply(self, answer: bytes) -> None:
        """What the call has printed, also through C's `printf`, is written first."""
        for stream in self._streams:
            if not stream.closed:
                stream.flush()
        if self._c is not None:
            self._c.fflush(None)
        if os.getpid() != self._id:
            # The call has forked, and only its parent may answer.
            os._exit(0)
        self._replies.write(answer)
        self._replies.flush()
