"""The worker: it reads a call from each line of standard input, runs it, and answers."""

import binascii
import io
import json
import mmap
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

from . import answers, packages
from .importer import Importer
from .initializing import Changes
from .process import Process
from .values import Unpickler

# Bytes, or the name of the shared input that holds them.
Piece = bytes | str
# Pickles that share one memo and of which the last is the value, and their out-of-band buffers.
Payload = tuple[list[Piece], list[str]]

CACHED_FUNCTIONS = 64


class Worker:
    def __init__(self, shared: str) -> None:
        self._shared = shared
        self._functions: dict[Piece, Callable[..., Any]] = {}
        self._replacements: dict[str, Callable[..., Any]] = {}

    def read(self, piece: Piece) -> bytes:
        if isinstance(piece, bytes):
            return piece
        with open(f"{self._shared}/{piece}", "rb") as file:
            return file.read()

    def _map(self, name: str) -> mmap.mmap:
        """A call may write to its array, and changes only its own copy of those pages."""
        with open(f"{self._shared}/{name}", "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def _load(self, payload: Payload, futures: Callable[[int], Any] | None = None) -> Any:
        pieces, buffers = payload
        first = pieces[0]
        if len(pieces) == 1 and not (buffers or futures or self._replacements) and isinstance(first, bytes):
            return pickle.loads(first)
        file = io.BytesIO(b"".join(map(self.read, pieces)))
        unpickler = Unpickler(file, self._replacements, map(self._map, buffers))
        if futures:
            unpickler.persistent_load = futures  # type: ignore[method-assign]
        for _ in pieces[1:]:
            unpickler.load()
        return unpickler.load()

    def initialize(self, payload: Payload) -> None:
        changes = Changes()
        self._replacements = changes.watchers()
        initializer, arguments = self._load(payload)
        self._replacements = changes.record(lambda: initializer(*arguments))

    def run(self, text: str) -> Any:
        envelope = self.read(text[1:]) if text.startswith("@") else binascii.a2b_base64(text)
        (packed, is_stable, first), arguments, results, is_chunk = pickle.loads(envelope)
        # These come first, since they bring the script's classes as they were when their calls were made.
        futures = [self._load(([result], [])) for result in results].__getitem__ if results else None
        function = self._functions.get(packed[0][-1]) if is_stable else None
        if function is None:
            function = self._load(packed, futures)
            if is_stable:
                if len(self._functions) >= CACHED_FUNCTIONS:
                    del self._functions[next(iter(self._functions))]
                self._functions[packed[0][-1]] = function
        args, kwargs = self._load(arguments, futures and (lambda number: futures(first + number)))
        return [function(*each) for each in args] if is_chunk else function(*args, **kwargs)


def main(context: bytes) -> None:
    worker, process = Worker(os.environ["SPACE_SHARED"]), Process()
    _, sources, paths, installed, initializer, digests = pickle.loads(context)
    if packages.VARIABLE in os.environ:
        packages.check(digests)
    # A worker in an image or an environment of its own must not get the script's packages.
    paths = paths if "SPACE_SOFTWARE" not in os.environ else []
    sys.path[1:1] = [path for path in paths if path not in sys.path]
    sys.meta_path.insert(0, Importer(sources, installed, bool(paths)))
    del sys.argv[1:]
    parse = json.JSONDecoder().raw_decode
    for line in process.requests:
        request = parse(line.decode())[0]
        process.enter(request["cwd"], request["env"])
        try:
            if initializer:
                worker.initialize(initializer)
                initializer = None
            answer = answers.of_value(worker.run(request["call"]), request["folder"])
        except BaseException as error:
            answer = answers.of_error(error, request["folder"], is_fatal=initializer is not None)
        process.reply(answer)
