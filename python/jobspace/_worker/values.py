"""Pickles and unpickles the values that go to a worker and back."""

import copyreg
import functools
import io
import marshal
import operator
import pickle
import types
from collections.abc import Callable, Iterable
from typing import IO, Any

import cloudpickle

PROTOCOL = 5
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CACHED_FUNCTION = type(functools.cache(abs))


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, buffer_callback: Callable[[pickle.PickleBuffer], Any] | None = None) -> None:
        super().__init__(file, PROTOCOL, buffer_callback)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is types.CodeType:
            # cloudpickle drops the name of the file, which a traceback needs.
            return marshal.loads, (marshal.dumps(obj, 2),)
        if kind is _CACHED_FUNCTION and obj.__module__ == "__main__":
            return operator.methodcaller("__call__", obj.__wrapped__), (functools.lru_cache(**obj.cache_parameters()),)
        # Pickle would call the class with the exception's `args`, which are seldom what a custom `__init__` takes.
        if (
            isinstance(obj, BaseException)
            and isinstance(kind.__init__, types.FunctionType)
            and not isinstance(kind.__reduce__, types.FunctionType)
            and not isinstance(kind.__reduce_ex__, types.FunctionType)
            and kind not in copyreg.dispatch_table
        ):
            return copyreg.__newobj__, (kind, *obj.args), _attributes(obj)  # type: ignore[attr-defined]
        return super().reducer_override(obj)


def _attributes(error: BaseException) -> dict[str, Any]:
    """Includes those that built-in bases and `__slots__` keep outside `__dict__`."""
    members = (
        name
        for base in type(error).__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
        if base.__name__ != "BaseExceptionGroup"
    )
    given = {name: value for name in members if (value := getattr(error, name, None)) is not None}
    return {"args": error.args, **given, **vars(error)}


def dumps(value: Any) -> bytes:
    if type(value) in SCALARS:
        return pickle.dumps(value, PROTOCOL)
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


class Unpickler(pickle.Unpickler):
    """`replacements` wraps cloudpickle's helpers, by their names. Each gets the helper, and then its arguments."""

    def __init__(
        self,
        file: IO[bytes],
        replacements: dict[str, Callable[..., Any]],
        buffers: Iterable[Any] | None = None,
    ) -> None:
        super().__init__(file, buffers=buffers)
        self._replacements = replacements

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name in self._replacements and module.startswith("cloudpickle"):
            replacement = self._replacements[name]
            return lambda *arguments: replacement(found, *arguments)
        return found
