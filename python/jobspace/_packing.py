"""Pickles functions and arguments, and sets their large parts aside for the file store."""

import functools
import io
import operator
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import _identity
from ._blobs import Blob, Blobs
from ._classes import with_lasting_id
from ._future import Future
from ._modules import Modules
from ._stability import immutable_parts
from ._worker.values import PROTOCOL, SCALARS, Pickler

# A larger pickle goes to the file store.
INLINE_BYTES = 32 << 10
# A function of this size is as small as its hash.
TINY_BYTES = 128
# The most arrays of one value that become files. Each is an input of the job.
BUFFERS = 256
# How far `_parts` looks for large values.
DEPTH, WIDTH = 4, 32
CACHED_FUNCTIONS = 256


class Packed(NamedTuple):
    """`pieces` are pickles that share one memo. The last is the value, and the others are large parts of it."""

    pieces: list[bytes | Blob]
    buffers: list[Blob]
    futures: list[Future[Any]]
    identity: bytes = b""

    def blobs(self) -> list[Blob]:
        return [piece for piece in self.pieces if type(piece) is Blob] + self.buffers

    def for_worker(self) -> tuple[list[bytes | str], list[str]]:
        pieces = [piece.hash if isinstance(piece, Blob) else piece for piece in self.pieces]
        return pieces, [blob.hash for blob in self.buffers]


class Function:
    """`is_stable` says that no call can change it, so a worker may keep it for the next."""

    def __init__(self, name: str, packed: Packed, is_stable: bool) -> None:
        self.name, self.packed, self.is_stable = name, packed, is_stable
        self.blobs = packed.blobs()
        self.hashes = tuple(blob.hash for blob in self.blobs)
        self.for_worker = packed.for_worker(), is_stable, len(packed.futures)
        last = packed.pieces[-1]
        # It is sent with each call, though its hash would be shorter.
        self.is_inline = isinstance(last, bytes) and len(last) > TINY_BYTES


def _writes_to_file(array: Any, numpy: Any) -> bool:
    while isinstance(array, numpy.ndarray):
        if isinstance(array, numpy.memmap) and array.mode in ("r+", "w+"):
            return True
        array = array.base
    return False


def _set_aside(blobs: Blobs, buffers: list[Blob], buffer: pickle.PickleBuffer) -> bool:
    data = buffer.raw()
    if len(data) < _identity.LARGE_BUFFER or len(buffers) >= BUFFERS:
        return True
    buffers.append(blobs.of(data))
    return False


class _CallPickler(Pickler):
    def __init__(self, blobs: Blobs, modules: Modules) -> None:
        self._file, self._blobs, self._modules = io.BytesIO(), blobs, modules
        self.buffers: list[Blob] = []
        self.futures: dict[Future[Any], int] = {}
        # A bound method would make a cycle, which keeps the arguments alive until the next garbage collection.
        super().__init__(self._file, functools.partial(_set_aside, blobs, self.buffers))

    def persistent_id(self, obj: Any) -> int | None:
        return self.futures.setdefault(obj, len(self.futures)) if type(obj) is Future else None

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.CodeType:
            self._modules.note(obj)
        if (numpy := sys.modules.get("numpy")) and _writes_to_file(obj, numpy):
            # A call gets a copy, where its writes would be lost. This view refuses them.
            return numpy.broadcast_to, (numpy.array(obj), obj.shape)
        reduced = super().reducer_override(obj)
        return with_lasting_id(obj, reduced) if isinstance(obj, type) else reduced

    def piece(self, value: Any) -> bytes:
        self._file.seek(0)
        self._file.truncate()
        self.dump(value)
        return self._file.getvalue()


def _parts(value: Any, depth: int) -> Iterator[Any]:
    """The values inside small lists, tuples and dicts."""
    if depth and type(value) in (tuple, list, dict) and len(value) <= WIDTH:
        for item in value.values() if type(value) is dict else value:
            yield from _parts(item, depth - 1)
    else:
        yield value


class Packer:
    def __init__(self, blobs: Blobs, modules: Modules, has_key: bool, inherited: dict[str, str]) -> None:
        self._blobs, self._modules, self._has_key, self._inherited = blobs, modules, has_key, inherited
        self._stable: dict[Any, tuple[list[Any], Function]] = {}
        self._seen: dict[bytes, Blob | None] = {}

    def _pickler(self) -> _CallPickler:
        return _CallPickler(self._blobs, self._modules)

    def _identity(self, value: Any) -> bytes:
        return _identity.digest(value, self._blobs, self._inherited) if self._has_key else b""

    def pack(self, value: Any) -> Packed:
        pickler = self._pickler()
        pieces = [pickler.piece(value)]
        parts = list(_parts(value, DEPTH)) if len(pieces[0]) > INLINE_BYTES else []
        if len(parts) > 1:
            # Large parts come first, so that their bytes are the same in all calls that share them.
            sizes = [(len(self._pickler().piece(part)), part) for part in parts]
            large = [part for size, part in sorted(sizes, key=lambda pair: -pair[0]) if size > INLINE_BYTES]
            pickler = self._pickler()
            pieces = [pickler.piece(part) for part in (*large, value)]
        stored = [self._blobs.of(piece) if len(piece) > INLINE_BYTES else piece for piece in pieces]
        return Packed(stored, pickler.buffers, list(pickler.futures), self._identity(value))

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Packed:
        if not kwargs and SCALARS.issuperset(map(type, args)):
            piece = pickle.dumps((args, kwargs), PROTOCOL)
            if len(piece) <= INLINE_BYTES:
                return Packed([piece], [], [], self._identity((args, kwargs)))
        return self.pack((args, kwargs))

    def function(self, function: Any) -> Function:
        """The function as it is now, with the present values of its globals."""
        parts = immutable_parts(function)
        key = getattr(function, "__code__", None) or id(function)
        known, packed = self._stable.get(key, (None, None)) if parts else (None, None)
        if parts and known and packed and len(parts) == len(known) and all(map(operator.is_, parts, known)):
            if not packed.is_inline:
                return packed
            packed = self.shared(packed)
        else:
            name = getattr(function, "__name__", None)
            name = name if isinstance(name, str) and name.isprintable() else type(function).__name__
            packed = Function(name[:100], self.pack(function), parts is not None)
            packed = self.shared(packed, is_repeated=False)
        if parts:
            if len(self._stable) >= CACHED_FUNCTIONS:
                self._stable.clear()
            self._stable[key] = parts, packed
        return packed

    def shared(self, function: Function, is_repeated: bool = True) -> Function:
        """Makes a function that is used again a file, so that it travels once. For one call, that would cost more."""
        *parts, piece = function.packed.pieces
        if isinstance(piece, Blob) or not function.is_inline:
            return function
        if len(self._seen) >= CACHED_FUNCTIONS:
            self._seen.clear()
        if not is_repeated and piece not in self._seen:
            self._seen[piece] = None
            return function
        blob = self._seen[piece] = self._seen.get(piece) or self._blobs.of(piece)
        return Function(function.name, function.packed._replace(pieces=[*parts, blob]), function.is_stable)
