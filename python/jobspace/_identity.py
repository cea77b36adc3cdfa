"""Hashes a value so that a later run of the script gets the same hash for an equal value.

A plain pickle will not do. It depends on the order of sets, on which equal strings are one object, and on line numbers.
"""

import functools
import hashlib
import pickle
import types
import typing
from collections.abc import Callable
from typing import Any

from ._blobs import Blobs
from ._classes import with_lasting_id
from ._future import Future
from ._worker.values import Pickler

LARGE_BUFFER = 256 << 10
_CODE = ("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_name", "co_flags")
_SIGNATURE = ("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_exceptiontable")


def _is_hashed_by_address(value: Any) -> bool:
    kind: Any = type(value)
    return value is not None and kind.__hash__ is object.__hash__


def _add_buffer(blobs: Blobs, add: Callable[[bytes], None], buffer: pickle.PickleBuffer) -> None:
    data = buffer.raw()
    add(blobs.of(data).hash.encode() if len(data) >= LARGE_BUFFER else hashlib.sha256(data).digest())


class _Hasher(Pickler):
    def __init__(
        self, blobs: Blobs, inherited: dict[str, str], open_sets: frozenset[int], futures: dict[Any, int]
    ) -> None:
        self.hash = hashlib.sha256()
        self._blobs, self._inherited, self._open_sets, self._futures = blobs, inherited, open_sets, futures
        super().__init__(
            types.SimpleNamespace(write=self.hash.update), functools.partial(_add_buffer, blobs, self.hash.update)
        )

    def persistent_id(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is str:
            # The call may look up the variable that a text names.
            text = f"v{len(obj)} {obj}={self._inherited[obj]}" if obj in self._inherited else f"s{obj}"
            return text.encode(errors="surrogatepass")
        if kind is types.CodeType:
            return b"c" + self._digest([getattr(obj, name, None) for name in _CODE + _SIGNATURE], self._open_sets)
        if kind is typing.TypeVar:
            return b"t" + obj.__name__.encode()
        if isinstance(obj, Future):
            # The call's token has each future's value once, in this order.
            return f"f{self._futures.setdefault(obj, len(self._futures))} {obj._identity}".encode()
        # Objects that are hashed by their address may form a graph, in which this would not end.
        is_plain_set = kind in (set, frozenset) and not any(map(_is_hashed_by_address, obj))
        if is_plain_set and id(obj) not in self._open_sets:
            digests = sorted(self._digest(item, self._open_sets | {id(obj)}) for item in obj)
            return b"".join([kind.__name__.encode(), *digests])
        return None

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if isinstance(obj, type):
            return with_lasting_id(obj, reduced)
        if isinstance(obj, types.FunctionType) and reduced is not NotImplemented:
            # This lists what happens to be imported by now.
            reduced[2][1].pop("_cloudpickle_submodules", None)
        return reduced

    def _digest(self, value: Any, open_sets: frozenset[int]) -> bytes:
        return _Hasher(self._blobs, self._inherited, open_sets, self._futures).of(value)

    def of(self, value: Any) -> bytes:
        self.dump(value)
        return self.hash.digest()


def digest(value: Any, blobs: Blobs, inherited: dict[str, str]) -> bytes:
    """`inherited` has the variables that calls get from this process."""
    return _Hasher(blobs, inherited, frozenset(), {}).of(value)
