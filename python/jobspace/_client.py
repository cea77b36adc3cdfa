"""The client for commands, batches, named data and tuples."""

import json
import os
import subprocess
from collections.abc import Iterable, Sequence
from typing import Any

from . import _native, _options, _programs
from ._batch import Batch
from ._service import Service
from .errors import Error

Path = str | os.PathLike[str]


class Client:
    """A connection to a space. Without arguments it finds the server as `space` does."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        access: Path | None = None,
        profile: str | None = None,
        space: str | None = None,
    ) -> None:
        token = token or (os.environ.get("SPACE_TOKEN") if url else None)
        if (url is None) != (token is None):
            raise ValueError("url and token go together; or name an access file")
        if sum(given is not None for given in (url, access, profile)) > 1:
            raise ValueError("give only one of url, access and profile")
        access = access and os.path.abspath(access)
        self._connection = _native.Connection((url, token) if url and token else None, access, profile, space)
        self._words = _options.words({"url": url, "access": access, "profile": profile, "space": space})[0]
        self._environment = {name: value for name, value in os.environ.items() if name.startswith("SPACE_")}
        self._environment.update({"SPACE_TOKEN": token} if token else {})

    def _run(self, *words: str) -> Any:
        """Runs a verb of `space` whose work is more than a request, and returns what it prints."""
        others = {name: value for name, value in os.environ.items() if not name.startswith("SPACE_")}
        command = [_programs.space(), "--json", *self._words, *words]
        done = subprocess.run(command, env=others | self._environment, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode != 0:
            raise Error(done.stderr.decode(errors="replace").strip().removeprefix("space: "))
        return [json.loads(line) for line in done.stdout.splitlines()]

    def submit(
        self,
        command: Sequence[Path | int | float] | Path | None = None,
        *,
        open: bool = False,
        append: Batch | int | str | None = None,
        **options: Any,
    ) -> Batch:
        """Does what `space submit` does, whose long options are the keyword arguments.

        `command` is a list of a program and its arguments, the path of a workflow or JSDL file, or with `shell=True`
        shell code.
        """
        for value in append, *options.values():
            for each in value if isinstance(value, list | tuple | set) else [value]:
                if isinstance(each, Batch):
                    each._check_not_replaced()
        words, stdin = _options.words(options)
        if isinstance(command, str) and options.get("shell"):
            words += ["--", command]
        elif isinstance(command, str | os.PathLike):
            if not os.path.exists(command):
                raise Error(f"there is no file {os.fspath(command)!r}; give a command as a list, or add shell=True")
            words.insert(0, os.path.join(".", command))
        elif command is not None:
            words += ["--", *(_options.text("the command", word) for word in command)]
        into = None if append is None else str(append)
        return Batch(self, self._connection.submit(words, os.getcwd(), stdin, open, into))

    def batch(self, id: int | str) -> Batch:
        """Finds a batch by its number or name, or `"last"`."""
        return Batch(self, self._connection.batch(str(id)))

    def batches(self) -> list[Batch]:
        return [Batch(self, batch) for batch in self._connection.batches(None)]

    def takers(self) -> list[dict[str, Any]]:
        """As in `space takers --json`."""
        return list(json.loads(self._connection.takers()))

    def services(self) -> list[dict[str, Any]]:
        """The services that connected sites offer, with their signatures."""
        return list(json.loads(self._connection.services()))

    def service(self, name: str, **options: Any) -> Service:
        """The service `NAME` or `NAME@VERSION`. Options such as `retries`, `reuse` and `site` hold for its calls."""
        return Service(self, name, options)

    def put_data(self, name: str, path: Path, *, overwrite: bool = False) -> None:
        """Keeps a file or folder on the server, for `input="data:NAME"`."""
        self._run("data", "put", *["--overwrite"] * overwrite, "--", name, os.fspath(path))

    def remove_data(self, name: str) -> None:
        self._run("data", "rm", "--", name)

    def write(self, tuples: str | Iterable[str], *, ttl: float | None = None, priority: int = 0) -> list[str]:
        """Writes XML documents to the space, all or none, and returns their ids. `ttl` is in seconds."""
        return self._connection.write_tuples([tuples] if isinstance(tuples, str) else list(tuples), ttl, priority)

    def read(self, template: str, *, wait: float = 0, max: int = 1) -> list[str]:
        """Returns tuples that match, and waits this many seconds for the first."""
        return self._connection.find_tuples(template, False, wait, max)

    def take(self, template: str, *, wait: float = 0, max: int = 1) -> list[str]:
        """Like `read`, and removes them."""
        return self._connection.find_tuples(template, True, wait, max)

    def count(self, template: str) -> int:
        return self._connection.count_tuples(template)
