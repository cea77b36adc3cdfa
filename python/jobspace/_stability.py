"""Tells whether a function would be pickled as it was the last time, without pickling it."""

import dis
import functools
import sys
import types
from typing import Any

import cloudpickle

from ._worker.values import SCALARS

# Walking a longer tuple takes as long as pickling it.
LONGEST_TUPLE = 64
_UNSET = object()


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> tuple[str, ...] | None:
    """None if the code assigns to a global or a variable of its closure, and so changes the function."""
    names = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_DEREF", "DELETE_DEREF") and instruction.argval in code.co_freevars:
            return None
        if instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            return None
        if instruction.opname.endswith("_GLOBAL") or instruction.opname in ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            names.append(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            if (more := _global_names(inner)) is None:
                return None
            names += more
    return tuple(names)


def _travels_by_name(value: Any) -> bool:
    module = value if type(value) is types.ModuleType else sys.modules.get(getattr(value, "__module__", None) or "")
    if module is None or module.__name__ == "__main__" or cloudpickle.list_registry_pickle_by_value():
        return False
    if value is module:
        return sys.modules.get(module.__name__) is module
    return vars(module).get(getattr(value, "__qualname__", "")) is value


def _collect(value: Any, parts: list[Any], seen: set[int]) -> bool:
    kind = type(value)
    if kind in SCALARS or value is _UNSET:
        parts.append(value)
        return True
    if kind is tuple:
        parts.append(value)
        return len(value) <= LONGEST_TUPLE and all(_collect(item, parts, seen) for item in value)
    if (kind is types.ModuleType or callable(value)) and _travels_by_name(value):
        parts.append(value)
        return True
    if kind is not types.FunctionType:
        return False
    if id(value) in seen:
        parts.append(value)
        return True
    seen.add(id(value))
    names = _global_names(value.__code__)
    if names is None or value.__dict__:
        return False
    parts += (value.__code__, value.__name__, value.__qualname__, value.__doc__, *value.__annotations__.values())
    try:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:
        return False
    namespace = value.__globals__
    inner = [namespace.get(name, _UNSET) for name in names]
    inner += (*cells, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    if SCALARS.issuperset(map(type, inner)):
        parts += inner
        return True
    return all(_collect(item, parts, seen) for item in inner)


def immutable_parts(function: Any) -> list[Any] | None:
    """The objects that the function's pickle is made of, or None if one of them could change in place."""
    parts: list[Any] = []
    return parts if _collect(function, parts, set()) else None
