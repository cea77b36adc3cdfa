"""Imports the modules that have travelled with the calls."""

import importlib.machinery
import importlib.util
import linecache
import os
import sys
import types
from collections.abc import Sequence
from typing import Any

# A module's path on the caller's machine, its source, and a package's folders there. A namespace package has no path.
Source = tuple[str | None, bytes, list[str] | None]


def is_own(path: str, installed: tuple[str, ...]) -> bool:
    path = os.path.join(os.path.abspath(path), "")
    return not path.startswith(installed) and "/site-packages/" not in path and "/dist-packages/" not in path


class Importer:
    """Modules keep their paths, so data files and extensions beside them are found where those paths exist."""

    def __init__(self, sources: dict[str, Source], installed: tuple[str, ...] | None, is_local: bool) -> None:
        """`installed` has the caller's folders of packages, if the calls have a key."""
        self._sources, self._installed, self._is_local = sources, installed, is_local

    def _refuse_if_own(self, name: str, path: Sequence[str] | None, installed: tuple[str, ...]) -> None:
        specs = (
            finder.find_spec(name, path)
            for finder in sys.meta_path
            if hasattr(finder, "find_spec") and finder is not self
        )
        origin = next((spec.origin for spec in specs if spec), None) or ""
        if origin.endswith(".py") and os.path.isfile(origin) and is_own(origin, installed):
            raise RuntimeError(f"the key would not notice a change to {origin}; add `import {name}` to your script")

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._sources:
            if self._installed and (self._is_local or name.rpartition(".")[0] in self._sources):
                self._refuse_if_own(name, path, self._installed)
            return None
        origin, _, folders = self._sources[name]
        loader: Any = _Loader(name, origin or "", self._sources[name][1])
        spec = importlib.machinery.ModuleSpec(name, loader, origin=origin)
        spec.submodule_search_locations = folders and list(folders)
        spec.has_location = origin is not None
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self._source)

    def get_code(self, fullname: str) -> types.CodeType:
        # An entry without a time is never compared with the file, which may have changed or be missing.
        linecache.cache[self.path] = (len(self._source), None, self.get_source(fullname).splitlines(True), self.path)
        return compile(self._source, self.path, "exec", dont_inherit=True)
