"""Collects the user's own modules, which travel with the calls."""

import ast
import contextlib
import dis
import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import re
import site
import sys
import sysconfig
import time
import types
from collections.abc import Iterator

from ._worker.importer import Source, is_own
from .errors import Error


@functools.cache
def installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(__file__)]
    return tuple(os.path.join(form(folder), "") for folder in folders for form in (os.path.abspath, os.path.realpath))


def _is_own(path: str) -> bool:
    return is_own(path, installed_folders())


def _find(name: str) -> importlib.machinery.ModuleSpec | None:
    """Finds a module without running it or its packages."""
    if name in sys.modules:
        # Reading an attribute would run a module that is loaded lazily.
        with contextlib.suppress(AttributeError):
            spec = object.__getattribute__(sys.modules[name], "__dict__").get("__spec__")
            return spec if isinstance(spec, importlib.machinery.ModuleSpec) and spec.name == name else None
        return None
    package = name.rpartition(".")[0]
    with contextlib.suppress(ImportError, ValueError, KeyError):
        if not package:
            return importlib.util.find_spec(name)
        parent = _find(package)
        if parent and parent.submodule_search_locations:
            return importlib.machinery.PathFinder.find_spec(name, list(parent.submodule_search_locations))
    return None


def _imports_of_source(source: bytes, package: str) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with contextlib.suppress(ImportError):
                    base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in node.names)


@functools.lru_cache(maxsize=4096)
def _imports_of_code(code: types.CodeType) -> tuple[str, ...]:
    names, base = [], ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            base = instruction.argval
            names.append(base)
        elif instruction.opname == "IMPORT_FROM":
            names.append(f"{base}.{instruction.argval}")
    return tuple(names)


def _check_is_as_imported(name: str, path: str, source: bytes) -> None:
    """Compares the module's functions with its file, if that was written after this process started."""
    if name not in sys.modules or os.path.getmtime(path) < _process_start():
        return
    with contextlib.suppress(SyntaxError, ValueError):
        codes = [
            code for code in compile(source, path, "exec", dont_inherit=True).co_consts if type(code) is types.CodeType
        ]
        for value in list(object.__getattribute__(sys.modules[name], "__dict__").values()):
            if (
                type(value) is types.FunctionType
                and value.__code__.co_filename == path
                and value.__qualname__ == value.__code__.co_name
            ):
                namesakes = [code for code in codes if code.co_name == value.__code__.co_name]
                if namesakes and value.__code__ not in namesakes:
                    raise Error(
                        f"{path} has changed since it was imported; call importlib.reload({name}), or start again"
                    )


def _process_start() -> float:
    with open("/proc/self/stat") as stat:
        ticks = int(stat.read().rpartition(")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK") - 1


class Modules:
    """Those that are loaded, and all that these and the calls' functions import later.

    A file is read once, and again only after a reload. So editing it for the next run does not change this one.
    """

    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}
        # The hashes of those that cannot travel, such as extensions. Workers that see their files import them there.
        self._compiled: dict[str, bytes] = {}
        self._seen: set[str] = set()
        self._loaded = 0
        self._specs: dict[str, object] = {}
        self._wanted: list[str] = []
        self._resolved: set[str] = set()

    def note(self, code: types.CodeType) -> None:
        """Notes the code of a function that travels by value."""
        self._wanted += (name for name in _imports_of_code(code) if name not in self._resolved)

    def update(self) -> bool:
        """Returns whether the sources have changed."""
        modules = sys.modules
        if not self._specs and not self._wanted and len(modules) == self._loaded:
            return False
        reloaded = [
            name for name, spec in self._specs.items() if getattr(modules.get(name), "__spec__", None) is not spec
        ]
        if not reloaded and not self._wanted and len(modules) == self._loaded:
            return False
        before, self._loaded = (dict(self.sources), dict(self._compiled)), len(modules)
        wanted, self._wanted = self._wanted, []
        self._resolved.update(name for name in wanted if _find(name.partition(".")[0]))
        self._seen.difference_update(reloaded)
        wanted += [*reloaded, *(modules.copy().keys() - self._seen)]
        while wanted:
            name = wanted.pop()
            if name not in self._seen:
                self._seen.add(name)
                wanted += self._add(name)
        # A name that was not found may be a module by the time that it is loaded.
        self._seen.intersection_update(modules.copy().keys() | self.sources.keys())
        return (self.sources, self._compiled) != before

    def digest(self, inherited: dict[str, str]) -> bytes:
        """Includes those of the variables that the sources name."""
        digest = hashlib.sha256(repr(sorted(self._compiled.items())).encode())
        for name, (_, source, _) in sorted(self.sources.items()):
            quoted = set(re.findall(r"""["'](\w+)["']""", source.decode(errors="replace")))
            variables = [(variable, inherited[variable]) for variable in sorted(quoted & inherited.keys())]
            digest.update(ascii((name, variables)).encode() + hashlib.sha256(source).digest())
        return digest.digest()

    def _add(self, name: str) -> list[str]:
        """Returns the names of further modules to look at."""
        package = name.rpartition(".")[0]
        spec = _find(name) if name and name != "__main__" else None
        further = [package] if package and package not in self._seen else []
        self._specs.pop(name, None)
        if spec is None:
            return further
        folders = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
        if spec.origin is None and folders and all(map(_is_own, folders)):
            self.sources[name] = (None, b"", folders)
        elif spec.origin and spec.origin.endswith(".py") and _is_own(spec.origin) and os.path.isfile(spec.origin):
            with open(spec.origin, "rb") as file:
                source = file.read()
            if type(spec.loader) is importlib.machinery.SourceFileLoader:
                try:
                    _check_is_as_imported(name, spec.origin, source)
                except Error:
                    self._seen.discard(name)
                    self._loaded = 0
                    raise
            self.sources[name] = (os.path.abspath(spec.origin), source, folders)
            self._specs[name] = spec if name in sys.modules else None
            further += _imports_of_source(source, spec.parent or "")
        elif spec.has_location and spec.origin and _is_own(spec.origin):
            with contextlib.suppress(OSError, AttributeError):
                self._compiled[name] = hashlib.sha256(spec.loader.get_data(spec.origin)).digest()  # type: ignore[union-attr]
        return further
