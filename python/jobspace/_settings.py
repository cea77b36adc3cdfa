"""What calls have in common: their jobs' options, and what their workers start with."""

import functools
import glob
import hashlib
import io
import json
import os
import pathlib
import pickle
import sys
import uuid
import zipfile
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cloudpickle

from . import _native, _options, _packages, _worker
from ._batch import Json
from ._blobs import Blob, Blobs
from ._modules import Modules, installed_folders
from ._packing import Packer
from ._worker import packages
from .errors import warn

PYTHON = f"python3.{sys.version_info.minor}"
# Each call's description has this, so it is short.
_START = "import os,sys;sys.path[:0]=[os.getenv('SPACE_SHARED')+'/'+sys.argv[1]];from _jobspace import *;main(context)"
_OF_BATCH = ("name", "priority", "max_running", "max_fails", "after", "webhook", "deadline", "probability", "budget")
# Limits, retries and the choice of a taker do not change a value.
_GIVEN = (
    "env",
    "setup",
    "inputs",
    "outputs",
    "cwd",
    "cpus",
    "gpus",
    "arch",
    "os",
    "rules",
    "application",
    "image",
    "environment",
    "resources",
    "gpu_memory",
)
_PYTHON_VERSION = ".environment/.python-version"
_REFUSED = {
    "reuse": "give the executor a key instead",
    "key": "only the executor itself has one",
    "after_each": "give a future as an argument instead",
    "program_for": "a call has no program of its own",
    "alternative": "a call has no program of its own",
    "nodes": "a call runs in one process",
    "processes": "a call runs in one process",
}


class Settings:
    """The options of an executor, or of one result of its `options`."""

    def __init__(self, connection: _native.Connection, options: Mapping[str, Any], folder: str) -> None:
        for name in _REFUSED.keys() & options.keys():
            raise TypeError(f"calls do not take the option {name}; {_REFUSED[name]}")
        if is_auto := options.get("environment") == "auto":
            options = {**options, "environment": _packages.requirements_file()}
        self._connection, self._folder, self._words = connection, folder, _options.words(options)[0]
        self._input_state = self._look_at_inputs()
        self.template = connection.template(self._words, self._folder)
        self.job: Json = json.loads(self.template.job())
        if is_auto:
            self.job.setdefault("env", {})[packages.VARIABLE] = "1"
        if "environment" in self.job:
            # Pickles need this very version of Python.
            inputs = [each for each in self.job["inputs"] if each["name"] != _PYTHON_VERSION]
            self.job["inputs"] = [*inputs, {"name": _PYTHON_VERSION, "source": f"data:,3.{sys.version_info.minor}"}]
        # About the size of a description of its calls.
        self.weight = len(self.template.job()) + 2000
        # Calls with equal values of this share a batch.
        self.batch_options = tuple(_options.words({name: options.get(name) for name in _OF_BATCH})[0])
        self.identity = hashlib.sha256(json.dumps([PYTHON, *map(self.job.get, _GIVEN)]).encode()).digest()

    def _look_at_inputs(self) -> list[tuple[str, int, int]]:
        given = (word.removeprefix("--input=") for word in self._words if word.startswith("--input="))
        paths = {os.path.join(self._folder, path) for text in given for path in (text, text.rpartition("=")[0]) if path}
        found = {match for path in paths for match in (path, *glob.glob(path, recursive=True))}
        found |= {
            f"{top}/{name}" for path in found for top, _, names in os.walk(path, followlinks=True) for name in names
        }
        stats = ((path, os.stat(path)) for path in sorted(found) if os.path.isfile(path))
        return [(path, stat.st_size, stat.st_ctime_ns) for path, stat in stats]

    def have_inputs_changed(self) -> bool:
        return bool(self._input_state) and self._look_at_inputs() != self._input_state

    def check_inputs_are_known(self) -> None:
        for source in (str(each["source"]) for each in self.job.get("inputs", [])):
            if "://" in source:
                raise ValueError(
                    f"a key cannot tell whether {source} has changed; give a file, or data:NAME after `space data put`"
                )

    def upload_inputs(self) -> None:
        self._connection.template(self._words, self._folder)


class Interpreters:
    """Chooses this very Python where takers see it, and otherwise the sites' own of the same version."""

    def __init__(self, is_local: bool) -> None:
        self._is_local = is_local
        self._chosen: dict[str, Json] = {}

    def apply(self, settings: Settings) -> None:
        if "application" not in settings.job and ("environment" in settings.job or "image" in settings.job):
            settings.job["executable"] = "python3"
        elif "application" not in settings.job:
            takers = json.dumps([settings.job.get(name) for name in ("sites", "hosts", "tags")])
            if takers not in self._chosen:
                self._chosen[takers] = self._choose(settings.template)
            settings.job |= self._chosen[takers]

    def _choose(self, template: _native.Template) -> Json:
        if self._is_local:
            return {"executable": sys.executable}
        if sys.prefix in ("/usr", "/usr/local"):
            return {"application": PYTHON}
        chosen: Json | None = json.loads(template.in_environment(sys.prefix, sys.executable))
        if chosen is None:
            warn(f"no taker has shown that it sees {sys.prefix}, so calls use the sites' own {PYTHON} and packages")
            return {"application": PYTHON}
        if sys.prefix == sys.base_prefix and not os.path.isdir(f"{sys.prefix}/conda-meta"):
            del chosen["activate"]
        return chosen


@functools.cache
def _runtime() -> dict[str, bytes]:
    """The worker's code and cloudpickle, so that a site needs nothing but Python."""
    modules = ("_jobspace_worker", _worker), ("cloudpickle", cloudpickle)
    paths = ((name, path) for name, package in modules for path in pathlib.Path(package.__path__[0]).glob("*.py"))
    return {f"{name}/{path.name}": path.read_bytes() for name, path in paths}


def _archive(context: bytes) -> bytes:
    """A ZIP file whose module `_jobspace` runs the worker."""
    start = f"""import sys
if sys.version_info[:2] != {sys.version_info[:2]}:
    sys.exit("the calls need {PYTHON}, but this site has started " + sys.version)
# The working directory is not on the path of the script either.
sys.path[:] = filter(None, sys.path)
from _jobspace_worker.main import main
context = __loader__.get_data("context")
"""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in {**_runtime(), "_jobspace.py": start.encode(), "context": context}.items():
            archive.writestr(name, data)
    return file.getvalue()


class Startup(NamedTuple):
    arguments: list[str]
    blobs: list[Blob]
    identity: bytes


class Startups:
    """A worker serves one executor only, so that no state of an earlier script reaches a later one."""

    def __init__(
        self,
        blobs: Blobs,
        modules: Modules,
        packer: Packer,
        paths: list[str],
        initializer: tuple[Callable[..., Any], Any] | None,
        has_key: bool,
        inherited: dict[str, str],
    ) -> None:
        self._blobs, self._modules, self._paths, self._inherited = blobs, modules, paths, inherited
        self._installed = installed_folders() if has_key else None
        self._executor = uuid.uuid4().hex
        self._initializer = packer.pack(initializer) if initializer else None
        if self._initializer and self._initializer.futures:
            raise TypeError("an initializer cannot be given a future; give that to the calls")
        self._current: Startup | None = None
        self._digests: dict[str, str] = {}
        modules.update()

    def current(self) -> Startup:
        if self._modules.update() or self._current is None or self._digests != _packages.digests:
            self._digests = dict(_packages.digests)
            sources, initializer = dict(sorted(self._modules.sources.items())), self._initializer
            start = initializer and initializer.for_worker()
            context = self._executor, sources, self._paths, self._installed, start, self._digests
            archive = self._blobs.of(_archive(pickle.dumps(context)))
            identity = hashlib.sha256(
                self._modules.digest(self._inherited) + (initializer.identity if initializer else b"")
            )
            self._current = Startup(
                ["-c", _START, archive.hash],
                [archive, *(initializer.blobs() if initializer else [])],
                identity.digest(),
            )
        return self._current
