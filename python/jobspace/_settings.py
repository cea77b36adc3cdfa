"""What calls have in common: their jobs' options, and what their workers start with."""

import functools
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

from . import _native, _options, _worker
from ._batch import Json
from ._blobs import Blob, Blobs
from ._modules import Modules, installed_folders
from ._packing import Packer
from .errors import warn

PYTHON = f"python3.{sys.version_info.minor}"
# Each call's description has this, so it is short.
_START = "import os,sys;sys.path[:0]=[os.getenv('SPACE_SHARED')+'/'+sys.argv[1]];from _jobspace import *;main(context)"
_OF_BATCH = ("name", "priority", "max_running", "max_fails", "after", "webhook", "deadline", "probability", "budget")
# Limits, retries and the choice of a taker do not change a value.
_GIVEN = ("env", "setup", "inputs", "outputs", "cwd", "cpus", "gpus", "arch", "os", "rules", "application")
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

    def __init__(self, connection: _native.Connection, options: Mapping[str, Any]) -> None:
        for name in _REFUSED.keys() & options.keys():
            raise TypeError(f"calls do not take the option {name}; {_REFUSED[name]}")
        self._connection, self._folder, self._words = connection, os.getcwd(), _options.words(options)[0]
        self.template = connection.template(self._words, self._folder)
        self.job: Json = json.loads(self.template.job())
        # About the size of a description of its calls.
        self.weight = len(self.template.job()) + 2000
        # Calls with equal values of this share a batch.
        self.batch_options = tuple(_options.words({name: options.get(name) for name in _OF_BATCH})[0])
        self.identity = hashlib.sha256(json.dumps([PYTHON, *map(self.job.get, _GIVEN)]).encode()).digest()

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
        if "application" not in settings.job:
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
    packages = ("_jobspace_worker", _worker), ("cloudpickle", cloudpickle)
    paths = ((name, path) for name, package in packages for path in pathlib.Path(package.__path__[0]).glob("*.py"))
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
    ) -> None:
        self._blobs, self._modules, self._paths = blobs, modules, paths
        self._installed = installed_folders() if has_key else None
        self._executor = uuid.uuid4().hex
        self._initializer = packer.pack(initializer) if initializer else None
        if self._initializer and self._initializer.futures:
            raise TypeError("an initializer cannot be given a future; give that to the calls")
        self._current: Startup | None = None

    def current(self) -> Startup:
        if self._modules.update() or self._current is None:
            sources, initializer = dict(sorted(self._modules.sources.items())), self._initializer
            context = self._executor, sources, self._paths, self._installed, initializer and initializer.for_worker()
            archive = self._blobs.of(_archive(pickle.dumps(context)))
            identity = hashlib.sha256(initializer.identity if initializer else b"")
            for name, (_, source, _) in sources.items():
                identity.update(name.encode() + hashlib.sha256(source).digest())
            self._current = Startup(
                ["-c", _START, archive.hash],
                [archive, *(initializer.blobs() if initializer else [])],
                identity.digest(),
            )
        return self._current
