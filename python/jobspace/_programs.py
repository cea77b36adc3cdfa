"""Finds `space`, and runs the server and taker of `local=True` with it."""

import contextlib
import functools
import gc
import importlib.metadata
import json
import os
import shutil
import subprocess
import time
import weakref

from . import _native
from .errors import Error

# How long a request to a local server is retried. That server does not come back once it has ended.
PATIENCE_SECONDS = 5.0

_keys_in_use: "weakref.WeakValueDictionary[str, LocalServer]" = weakref.WeakValueDictionary()
_servers: "weakref.WeakSet[LocalServer]" = weakref.WeakSet()


@functools.cache
def space() -> str:
    """The program that was installed with this package, or else the one on `PATH`."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("jobspace") or []:
            if file.name == "space" and os.path.isfile(path := str(file.locate())):
                return os.path.abspath(path)
    if found := shutil.which("space"):
        return found
    raise Error("the program `space` is not found; install the package from its wheel, or put `space` on PATH")


class LocalServer:
    """A process that ends with its standard input, and so with this one, however that dies."""

    def __init__(self, cpus: int | None, key: str | None) -> None:
        if key is not None and key in _keys_in_use:
            # Its executor may have been dropped.
            gc.collect()
        if key is not None and key in _keys_in_use:
            raise Error(f"another executor of this process uses the key {key!r}; shut that down first")
        given = [f"--{name}={value}" for name, value in (("cpus", cpus), ("key", key)) if value is not None]
        # In a session of its own, it does not get the terminal's Ctrl-C.
        self._process = subprocess.Popen(
            [space(), "serve-local", *given],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self._key = key
        _servers.add(self)
        try:
            access = json.loads(self._read())
            self.connection = _native.Connection((access["url"], access["token"]), None, None, None, PATIENCE_SECONDS)
            while not (takers := json.loads(self.connection.takers())):
                self.check()
                time.sleep(0.002)
        except BaseException:
            self._process.kill()
            self.close()
            raise
        self.cores: int = takers[0]["resources"]["cpus"]
        if key is not None:
            _keys_in_use[key] = self

    def _read(self) -> bytes:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return line
        raise Error(f"the local server has ended with status {self._process.wait()}")

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def check(self) -> None:
        if not self.is_alive():
            raise Error(f"the local server has ended with status {self._process.returncode}")

    def release_pipes(self) -> None:
        for pipe in (self._process.stdin, self._process.stdout):
            if pipe:
                pipe.close()

    def release_key(self) -> None:
        """From now on, another server with this key waits for this one to end."""
        if self._key is not None and _keys_in_use.get(self._key) is self:
            _keys_in_use.pop(self._key, None)

    def close(self) -> None:
        self.release_key()
        self.release_pipes()
        self._process.wait()


def _after_fork() -> None:
    """A child that held the pipes would keep the server from ending."""
    for server in list(_servers):
        server.release_pipes()


os.register_at_fork(after_in_child=_after_fork)
