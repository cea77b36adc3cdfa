"""A batch of commands, and its jobs."""

import functools
import json
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import _native, _options, _progress
from ._archives import Archive
from .errors import Error, warn

if TYPE_CHECKING:
    from ._client import Client

# How often progress is shown, and how long jobs may stand still before the reason is asked for.
PROGRESS_SECONDS = 0.5
STALL_SECONDS = 2.0

Json = dict[str, Any]


def pages(items: _native.Jobs, seconds: float = 3600) -> Iterator[list[Json]]:
    """A page is empty if nothing has come for this long."""
    while (page := items.next_page(seconds)) is not None:
        yield json.loads(page)


class Stall:
    """Tells the user, once for each reason, of jobs that will not start by themselves."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def explain(self, batch: _native.Batch) -> None:
        try:
            groups = json.loads(batch.why(None))
        except Error:
            # The wait itself goes on through an outage, and reports any other error.
            return
        for group in groups:
            # A reason may name amounts of time, which change.
            if not group["fits"] and (gist := "".join(filter(str.isalpha, group["reason"]))) not in self._told:
                self._told.add(gist)
                warn(f"job {group['first']} waits: {group['reason']}")


class Job:
    """A job as it was when it was read. `info` has all fields of `space jobs --json`."""

    def __init__(self, connection: _native.Connection, info: Json) -> None:
        self._connection = connection
        self.info = info
        self.id: str = info["id"]
        self.index: int = info["index"]
        self.values: dict[str, str] = info["values"]
        self.step: str | None = info.get("step")
        self.status: str = info["status"]
        self.outcome: str | None = info["outcome"]
        self.exit_code: int | None = info["exit_code"]
        self.reason: str | None = info["reason"]

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.outcome or self.status}>"

    @property
    def succeeded(self) -> bool:
        return self.outcome == "SUCCEEDED"

    def _read(self, content: Json | None) -> bytes:
        return self._connection.read(json.dumps(content)) if content else b""

    @property
    def stdout(self) -> str:
        """Bytes that are not UTF-8 become surrogates, so `os.fsencode` gives them back."""
        return self._read(self.info["stdout"]).decode(errors="surrogateescape")

    @property
    def stderr(self) -> str:
        return self._read(self.info["stderr"]).decode(errors="surrogateescape")

    @functools.cached_property
    def _archives(self) -> list[Archive]:
        return [Archive(self._connection, content) for content in self.info["files"].values() if content.get("packed")]

    @functools.cached_property
    def files(self) -> list[str]:
        """The names of its files. If they were too many for the server to list, this downloads their archive."""
        listed = [name for name, content in self.info["files"].items() if not content.get("packed")]
        return sorted([*listed, *(name for archive in self._archives for name in archive.members)])

    def read(self, name: str) -> bytes:
        """One of its `files`."""
        if name in self.info["files"]:
            return self._read(self.info["files"][name])
        for archive in self._archives:
            if name in archive.members:
                return b"".join(archive.pieces(name))
        raise FileNotFoundError(f"job {self.id} is {self.outcome or self.status} and has no file {name!r}")


class Batch:
    """As text it is its number, so it can be given to `after=`.

    `progress` turns a method's bar on or off. By default it shows in a terminal and in a notebook.
    """

    def __init__(self, client: "Client", batch: _native.Batch) -> None:
        self._client, self._batch = client, batch
        self.id = batch.number

    def __str__(self) -> str:
        return str(self.id)

    def __repr__(self) -> str:
        return f"<Batch {self.id}>"

    def status(self) -> Json:
        """As in `space status --json`."""
        return dict(json.loads(self._batch.status(None, 0)))

    def _check_not_replaced(self) -> None:
        """Fails if a restore has given the number to another batch."""
        self.status()

    def why(self) -> list[Json]:
        """Why jobs have not started."""
        self._check_not_replaced()
        return list(json.loads(self._batch.why(None)))

    def wait(self, timeout: float | None = None, *, progress: bool | None = None) -> Json:
        """Waits until all jobs are DONE, whatever their outcome, and returns the status."""
        began, stall = time.monotonic(), Stall()
        with _progress.bar(f"batch {self.id}", progress) as show:
            while True:
                left = PROGRESS_SECONDS if timeout is None else began + timeout - time.monotonic()
                status = dict(json.loads(self._batch.status(None, max(0.001, min(left, PROGRESS_SECONDS)))))
                show(status["done"], status["jobs"])
                if status["done"] == status["jobs"] and not status.get("open"):
                    return status
                if left <= 0:
                    raise TimeoutError(f"{status['done']} of the {status['jobs']} jobs of batch {self.id} are done")
                if status["blocked"] and time.monotonic() > began + STALL_SECONDS:
                    stall.explain(self._batch)

    def results(self, *, ordered: bool = True, progress: bool | None = None) -> Iterator[Job]:
        """Yields each job once it is DONE, failed ones too: in job order, or else as they finish."""
        stall, done, total = Stall(), 0, self.status()["jobs"]
        with _progress.bar(f"batch {self.id}", progress) as show:
            for page in pages(self._batch.results(ordered, 0), STALL_SECONDS):
                if not page:
                    stall.explain(self._batch)
                done += len(page)
                show(done, max(done, total))
                yield from (Job(self._client._connection, info) for info in page)

    def jobs(self) -> Iterator[Job]:
        """Yields all jobs as they are now."""
        self._check_not_replaced()
        return (Job(self._client._connection, info) for page in pages(self._batch.jobs(None)) for info in page)

    def table(self, *, progress: bool | None = None) -> list[Json]:
        """Waits, and returns the rows of `space jobs --csv --stdout`, which `pandas.DataFrame` takes."""
        self.wait(progress=progress)
        columns, rows = self._batch.table()
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def fetch(self, into: str | os.PathLike[str], *, pattern: str | None = None, overwrite: bool = False) -> None:
        """Waits, and does what `space fetch` does. `pattern` is its `--as`."""
        self.wait()
        words, _ = _options.words({"into": into, "as": pattern, "overwrite": overwrite})
        self._client._run("fetch", str(self.id), *words)

    def retry(self, **options: Any) -> None:
        """Takes the long options of `space retry`."""
        self._check_not_replaced()
        self._client._run("retry", str(self.id), *_options.words(options)[0])

    def cancel(self) -> int:
        """Returns how many jobs it has changed, as the next three do."""
        return self._batch.change("cancel", None)

    def hold(self) -> int:
        return self._batch.change("hold", None)

    def release(self) -> int:
        return self._batch.change("release", None)

    def purge(self) -> int:
        return self._batch.change("purge", None)

    def close(self) -> None:
        """Declares that an open batch has all its jobs."""
        self._batch.close()
