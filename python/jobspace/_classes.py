"""Makes a class of the script come back from a worker as that very class, also in a later run of the script."""

import collections
import threading
import weakref
from collections.abc import Callable
from typing import IO, Any

from ._worker.values import Unpickler

_SKELETONS = ("_make_skeleton_class", "_make_skeleton_enum")
_lock = threading.Lock()
_ids: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_namesakes: collections.Counter[str] = collections.Counter()


def with_lasting_id(kind: type, reduced: Any) -> Any:
    """Replaces the random id that cloudpickle gives a class which travels by value."""
    if reduced is NotImplemented or reduced[0].__name__ not in _SKELETONS:
        return reduced
    make, (*arguments, given, extra), *rest = reduced
    with _lock:
        if kind not in _ids:
            name = f"{kind.__module__}.{kind.__qualname__}"
            _namesakes[name] += 1
            _ids[kind] = f"{name}#{_namesakes[name]}"
            # A worker may have made the class, and then knows it by the id that it has given it.
            _classes[_ids[kind]] = _classes[given] = kind
        return make, (*arguments, _ids[kind], extra), *rest


def _find(make: Callable[..., type], *arguments: Any) -> type:
    return _classes.get(arguments[-2]) or make(*arguments)


def _keep_state(set_state: Callable[..., Any], kind: type, state: Any) -> None:
    """cloudpickle would replace the class's methods by copies that do not see the script's globals."""
    if kind not in _ids:
        set_state(kind, state)


_REPLACEMENTS: dict[str, Callable[..., Any]] = {name: _find for name in _SKELETONS}
_REPLACEMENTS["_class_setstate"] = _keep_state


def load(file: IO[bytes]) -> Any:
    return Unpickler(file, _REPLACEMENTS).load()
