"""Lets calls see what the initializer has changed, though each brings its own copy of the script's globals."""

import hashlib
import types
from collections.abc import Callable, Mapping
from typing import Any

from .values import Pickler

Replacements = dict[str, Callable[..., Any]]
_CODE = (types.FunctionType, types.ModuleType, type, classmethod, staticmethod, property)


def _digest(value: Any) -> bytes | None:
    """None if it cannot be pickled, and so is nothing that a call could bring."""
    digest = hashlib.sha256()
    try:
        if not isinstance(value, _CODE):
            Pickler(types.SimpleNamespace(write=digest.update)).dump(value)
    except Exception:
        return None
    return digest.digest()


class _Snapshot:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace
        self._before = {name: (value, _digest(value)) for name, value in self._items()}

    def _items(self) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in self._namespace.items() if not name.startswith("__")]

    def changes(self) -> dict[str, Any]:
        def is_changed(name: str, value: Any) -> bool:
            old, digest = self._before.get(name, (self, None))
            return old is not value or digest != _digest(value)

        return {name: value for name, value in self._items() if is_changed(name, value)}


class Changes:
    def __init__(self) -> None:
        self._modules: dict[str | None, dict[str, Any]] = {}
        self._classes: list[type] = []

    def watchers(self) -> Replacements:
        """For unpickling the initializer."""

        def function(set_state: Callable[..., Any], function: Any, state: Any) -> None:
            set_state(function, state)
            self._modules[function.__globals__.get("__name__")] = function.__globals__

        def kind(set_state: Callable[..., Any], kind: type, state: Any) -> None:
            set_state(kind, state)
            self._classes.append(kind)

        return {"_function_setstate": function, "_class_setstate": kind}

    def record(self, initialize: Callable[[], object]) -> Replacements:
        """Returns the replacements for unpickling calls."""
        modules = {name: _Snapshot(namespace) for name, namespace in self._modules.items()}
        classes = {kind: _Snapshot(vars(kind)) for kind in self._classes}
        initialize()
        variables = {name: changes for name, before in modules.items() if (changes := before.changes())}
        attributes = {kind: changes for kind, before in classes.items() if (changes := before.changes())}

        def function(set_state: Callable[..., Any], function: Any, state: Any) -> None:
            set_state(function, state)
            function.__globals__.update(variables.get(function.__globals__.get("__name__"), ()))

        def kind(set_state: Callable[..., Any], kind: type, state: Any) -> None:
            set_state(kind, state)
            for name, value in attributes.get(kind, {}).items():
                setattr(kind, name, value)

        return {"_function_setstate": function, "_class_setstate": kind} if variables or attributes else {}
