"""Imports the modules that have travelled with the calls."""

import importlib.machinery
import importlib.util
import linecache
import types
from collections.abc import Sequence
from typing import Any

# A module's path on the caller's machine, its source, and a package's folders there. A namespace package has no path.
Source = tuple[str | None, bytes, list[str] | None]


class Importer:
    """Modules keep their paths, so data files and extensions beside them are found where those paths exist."""

    def __init__(self, sources: dict[str, Source]) -> None:
        self._sources = sources

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._sources:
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
