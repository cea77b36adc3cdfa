"""Turns a finished job into its call's value or exception, its printed text and its files."""

import binascii
import contextlib
import functools
import hashlib
import io
import itertools
import json
import os
import pathlib
import pickle
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable
from typing import IO, Any

from . import _classes, _native
from ._archives import Archive
from ._batch import Json
from ._worker.answers import DATA
from .errors import CallFailed, RemoteTraceback, warn

ANSWER = ".answer"


class _Copies:
    """One temporary file for many values, since a process may open only so many."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)


class Stored:
    """A pickle: its bytes, or a file of this server, or a temporary file once that server has stopped."""

    __slots__ = ("__weakref__", "_copy", "connection", "content", "data")

    def __init__(self, connection: _native.Connection, data: bytes | None, content: Json | None = None) -> None:
        self.connection, self.data, self.content = connection, data, content
        self._copy: tuple[_Copies, int] | Exception | None = None

    @classmethod
    def of(cls, connection: _native.Connection, files: Json) -> "Stored | None":
        if ANSWER not in files:
            return None
        if inline := json.loads(binascii.a2b_base64(files[ANSWER]["data"]).decode()).get("pickle"):
            return cls(connection, binascii.a2b_base64(inline))
        if DATA in files and "data" in files[DATA]:
            return cls(connection, binascii.a2b_base64(files[DATA]["data"]))
        return cls(connection, None, files[DATA]) if DATA in files else None

    def digest(self) -> str:
        return str(self.content["hash"]) if self.content else hashlib.sha256(self.data or b"").hexdigest()

    def _download(self) -> IO[bytes]:
        with tempfile.NamedTemporaryFile() as file:
            self.connection.download(json.dumps(self.content), file.name)
            return open(file.name, "rb")

    @staticmethod
    def detach(values: Iterable["Stored"], is_server_alive: bool) -> None:
        """Copies values from a server that is about to stop."""
        copies = None
        for stored in values:
            try:
                if not is_server_alive:
                    raise ChildProcessError("the executor's server has ended")
                copies = copies or _Copies()
                start = copies.file.seek(0, io.SEEK_END)
                with stored._download() as file:
                    shutil.copyfileobj(file, copies.file)
                copies.file.flush()
                stored._copy = copies, start
            except Exception as error:
                stored._copy = error

    def open(self) -> IO[bytes]:
        """Other pickles may follow in the file."""
        if self.data is not None:
            return io.BytesIO(self.data)
        if self._copy is None:
            return self._download()
        if isinstance(self._copy, Exception):
            raise CallFailed(f"its value could not be kept when the executor ended: {self._copy}")
        # Opening it anew gives each reader a position of its own.
        file = open(f"/proc/self/fd/{self._copy[0].file.fileno()}", "rb")  # noqa: SIM115
        file.seek(self._copy[1])
        return file

    def read(self) -> bytes:
        with self.open() as file:
            return file.read(self.content["size"] if self.content else -1)

    def outcome(self) -> tuple[Any, Exception | None]:
        """The value, or why it cannot be unpickled. A failed download is raised, since it can be tried again."""
        file = self.open()
        try:
            # Most values have no class that has travelled, and the plain unpickler is much faster to set up.
            is_plain = self.data is not None and b"cloudpickle" not in self.data
            return pickle.load(file) if is_plain else _classes.load(file), None
        except Exception as error:
            return None, error
        finally:
            file.close()


def failure(job: Json, stored: Stored | None, stderr: str) -> tuple[BaseException, bool]:
    """The exception for a job that has no value, and whether the initializer has raised it."""
    said = f"job {job['id']} has failed: {job['reason'] or 'it gave no value'}"
    if stored is None or job["exit_code"] != 1:
        last_lines = "\n".join(stderr.strip().splitlines()[:20] if job["signal"] else stderr.strip().splitlines()[-20:])
        return CallFailed(f"{said}\n{last_lines}".strip(), job["cause"]), False
    with stored.open() as file:
        pickled, text, is_fatal = pickle.load(file)
    error: BaseException = CallFailed(f"{said} (that exception cannot be sent or rebuilt)", job["cause"])
    with contextlib.suppress(Exception):
        error = _classes.load(io.BytesIO(pickled))
    error.__cause__ = RemoteTraceback(f'in job {job["id"]} on {job["taker"]}\n"""\n{text}"""')
    return error, is_fatal


def printed(connection: _native.Connection, job: Json, stream: str) -> str:
    """Returns what the job has written to a stream, and writes it to this process's."""
    if not job[stream]:
        return ""
    text = connection.read(json.dumps(job[stream])).decode(errors="replace")
    with contextlib.suppress(OSError, ValueError, AttributeError):
        getattr(sys, stream).write(text)
        getattr(sys, stream).flush()
    return text


class Files:
    """Saves the files that calls write as `space run` does, in `results-BATCH/INDEX`."""

    def __init__(self, connection: _native.Connection) -> None:
        self._connection, self._parent = connection, pathlib.Path.cwd()
        self._folders: dict[int, pathlib.Path] = {}

    def _new_folder(self, batch: int) -> pathlib.Path:
        for number in itertools.count(1):
            folder = self._parent / (f"results-{batch}" if number == 1 else f"results-{batch}-{number}")
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
        warn(f"the files that calls write are saved in {folder}")
        return folder

    def save(self, job: Json) -> pathlib.Path | None:
        files = {name: content for name, content in job["files"].items() if name not in (ANSWER, DATA)}
        if not files:
            return None
        if job["batch"] not in self._folders:
            self._folders[job["batch"]] = self._new_folder(job["batch"])
        folder = self._folders[job["batch"]] / str(job["index"])
        for name, content in files.items():
            if content.get("packed"):
                archive = Archive(self._connection, content)
                for inner, member in archive.members.items():
                    self._place(folder, inner, member.mode, functools.partial(archive.save, inner))
            else:
                download = functools.partial(self._connection.download, json.dumps(content))
                self._place(folder, name, content.get("mode", 0), download)
        return folder

    def _place(self, folder: pathlib.Path, name: str, mode: int, write: Callable[[pathlib.Path], None]) -> None:
        path = folder / self._connection.path_of(name)
        os.makedirs(path if name.endswith("/") else path.parent, exist_ok=True)
        if not name.endswith("/"):
            write(path)
            path.chmod(path.stat().st_mode | (mode & 0o100))
