"""Calls the services that sites offer."""

import json
import os
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _native, _options
from ._batch import Job, Json, pages
from ._service_calls import CallStream
from .errors import Error

if TYPE_CHECKING:
    from ._client import Client

# How many calls `map` keeps ahead of its reader.
AHEAD = 10_000
# These hold for a batch as a whole, so the calls of a service with one of them stay together.
BATCH_WIDE = {"--key", "--max-running", "--max-fails", "--budget", "--deadline", "--after-each"}


class File:
    """A file or folder that a call has returned. It stays on the server, also as the argument of another call."""

    def __init__(self, client: "Client", batch: int, index: int, name: str) -> None:
        self._client, self._batch, self._index = client, batch, index
        self.name = name

    def __str__(self) -> str:
        return f"job:{self._batch}.{self._index}/{self.name}"

    def __repr__(self) -> str:
        return f"<File {self}>"

    def read(self) -> bytes:
        connection = self._client._connection
        (info,) = next(pages(connection.batch(str(self._batch)).results(True, self._index - 1)))[:1]
        if info["index"] != self._index:
            raise FileNotFoundError(f"{self} was purged")
        return Job(connection, info).read(self.name)

    def save(self, into: str | os.PathLike[str] = ".", *, overwrite: bool = False) -> Path:
        """Saves it under its name in a folder, and returns its path."""
        target = Path(into, self.name)
        if not overwrite and os.path.lexists(target):
            raise FileExistsError(f"{target} exists; pass overwrite=True to replace it")
        os.makedirs(into, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".fetch-", dir=into) as folder:
            self._client._run("fetch", f"{self._batch}.{self._index}", f"--into={folder}")
            os.replace(Path(folder, str(self._index), self.name), target)
        return target


def _plain(value: Any) -> Any:
    if isinstance(value, File):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.path.join(".", value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be the argument of a service")


_encode = json.JSONEncoder(default=_plain, allow_nan=False).encode


class Service:
    """Call it with keyword arguments, to get a future of its answer as a dict."""

    def __init__(self, client: "Client", name: str, options: dict[str, Any]) -> None:
        self._client = client
        words, _ = _options.words(options)
        self._template = client._connection.template(words, os.getcwd())
        self._may_overlap = BATCH_WIDE.isdisjoint(word.partition("=")[0] for word in words)
        self._native = _native.Service(name, self._template)
        self.info: Json = json.loads(self._native.declaration())
        self._files = [field["name"] for field in self.info["outputs"] if field["type"] == "file"]
        self._lock = threading.Lock()
        self._stream: CallStream | None = None

    def __repr__(self) -> str:
        return f"<Service {self.info['name']}({', '.join(field['name'] for field in self.info['inputs'])})>"

    def _check(self, arguments: dict[str, Any]) -> _native.Call:
        try:
            return self._native.check(_encode(arguments))
        except (TypeError, ValueError):
            for name, value in arguments.items():
                try:
                    _encode(value)
                except (TypeError, ValueError) as error:
                    raise Error(f"the argument {name}: {error}") from None
            raise

    def _read_answer(self, batch: int, index: int, text: str) -> Json:
        def file(name: str | list[str]) -> Any:
            if isinstance(name, list):
                return [file(each) for each in name]
            return File(self._client, batch, index, name) if name else None

        answer: Json = json.loads(text)
        answer.update((name, file(answer[name])) for name in self._files)
        return answer

    def __call__(self, /, **arguments: Any) -> "Future[Json]":
        call = self._check(arguments)
        with self._lock:
            while not (self._stream and (future := self._stream.add(call))):
                self._stream = CallStream(
                    self._client._connection, self._native, self._template, self._read_answer, self._may_overlap
                )
        return future

    def map(self, rows: Iterable[Mapping[str, Any]]) -> Iterator[Json]:
        """Makes a call for each dict or row of a data frame, and yields the answers in order."""
        futures: deque[Future[Json]] = deque()
        for row in rows.to_dict("records") if hasattr(rows, "to_dict") else rows:
            futures.append(self(**row))
            if len(futures) >= AHEAD:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
