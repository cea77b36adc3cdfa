"""The executor."""

import concurrent.futures
import copy
import itertools
import json
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from . import _purging
from ._calls import Call
from ._client import Client
from ._future import Future
from ._mapping import Item, Map
from ._modules import Modules
from ._packing import Function, Packer
from ._programs import LocalServer
from ._session import Session
from ._settings import Interpreters, Settings, Startups

T = TypeVar("T")

# How many calls joblib and Dask keep under way at least, so that sites see a demand before they have started pilots.
LEAST_WIDTH = 32
EXIT_SECONDS = 10

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def _at_exit() -> None:
    is_interrupted = getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1")
    for session in list(_sessions):
        try:
            session.interrupt() if is_interrupted else session.shut_down()
            session.wait()
        except KeyboardInterrupt:
            is_interrupted = True
            session.interrupt()
    _purging.at_exit(1 if is_interrupted else EXIT_SECONDS)


# The standard executors use this too. Unlike `atexit`, it comes while threads can still be started.
threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_sessions.clear)


def _failed(error: Exception) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


class _Shared:
    """What an executor shares with the results of its `options`. Dropping it shuts the executor down."""

    def __init__(self, session: Session, is_local: bool, initializer: tuple[Callable[..., Any], Any] | None) -> None:
        modules, paths = Modules(), [os.path.abspath(path) for path in sys.path] if is_local else []
        inherited = dict(os.environ) if is_local else {}
        self.lock = threading.RLock()
        self.packer = Packer(session.blobs, modules, session.has_key, inherited)
        self.startups = Startups(session.blobs, modules, self.packer, paths, initializer, session.has_key, inherited)
        self.interpreters = Interpreters(is_local)
        self.process = os.getpid()
        weakref.finalize(self, session.shut_down).atexit = False


class Executor(concurrent.futures.Executor):
    """Runs each call as a job, in a Python process that its taker keeps running.

    With `local=True` it starts a server and a taker on this machine, with `max_workers` cores. Otherwise it uses
    `client`, or the server that `space` would find, and `max_workers` limits the calls that run at once.

    With a `key`, a later run of the script gets the values of the calls that have succeeded, and waits for those that
    are running. Further keyword arguments are the long options of `space submit`.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        local: bool = False,
        key: str | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        client: Client | None = None,
        progress: bool | None = None,
        **options: Any,
    ) -> None:
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if local and client:
            raise ValueError("local=True has a server of its own, so it takes no client")
        if key is not None and (not isinstance(key, str) or not key):
            raise ValueError("a key is a name, such as 'screen-3'")
        server = LocalServer(max_workers, key) if local else None
        try:
            connection = server.connection if server else (client or Client())._connection
            self._session = Session(connection, key, server)
        except BaseException:
            if server:
                server.close()
            raise
        _sessions.add(self._session)
        self._key, self._progress, self._folder = key, progress, os.getcwd()
        self._width, self._cores = max_workers, server and server.cores
        try:
            self._shared = _Shared(self._session, local, (initializer, tuple(initargs)) if initializer else None)
            self._configure({"max_running": None if local else max_workers, **options})
        except BaseException:
            self.shutdown()
            raise

    def _configure(self, options: dict[str, Any]) -> None:
        given = dict(options)
        if self._key is not None and given.setdefault("name", self._key) != self._key:
            raise TypeError("the batches of an executor with a key are named by that, so leave out name")
        if self._cores and not given.get("input") and not given.get("output"):
            given.setdefault("cwd", self._folder)
        settings = Settings(self._session.connection, given, self._folder)
        if self._key is not None:
            settings.check_inputs_are_known()
        if self._cores and settings.job.get("cpus", 1) > self._cores:
            raise ValueError(f"a call cannot have {settings.job['cpus']} cores, since the executor has {self._cores}")
        with self._shared.lock:
            self._shared.interpreters.apply(settings)
            self._session.appender.batch_for(settings)
        self._options, self._settings = options, settings

    def options(self, **options: Any) -> "Executor":
        """The same executor, whose calls get these long options of `space submit` too."""
        self._session.check_open()
        view = copy.copy(self)
        view._folder = os.getcwd() if options.get("input") else self._folder
        view._configure(self._options | options)
        return view

    @property
    def _max_workers(self) -> int:
        """Dask reads this."""
        if width := self._cores or self._width:
            return width
        takers = json.loads(self._session.connection.takers())
        return max(LEAST_WIDTH, 2 * sum(int(taker["resources"]["cpus"]) for taker in takers))

    @property
    def _broken(self) -> bool:
        return self._session.pending.broken is not None

    def _prepare(self) -> None:
        if self._shared.process != os.getpid():
            raise RuntimeError("this executor belongs to the process that has forked; make a new one here")
        self._session.check_open()
        if self._settings.have_inputs_changed():
            self._configure(self._options)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """The function and the arguments are pickled at once, so later changes to them do not reach the call."""
        self._prepare()
        shared = self._shared
        with shared.lock:
            try:
                function, arguments = shared.packer.function(fn), shared.packer.arguments(args, kwargs)
            except Exception as error:
                return _failed(error)
            startup = shared.startups.current()
        return self._session.submit(Call(self._settings, startup, function, arguments, False))

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """With `buffersize`, the input is read only that far ahead of the results, so it may be endless."""
        if chunksize < 1 or (buffersize is not None and buffersize < 1):
            raise ValueError("chunksize and buffersize must be at least 1")
        self._prepare()
        deadline = None if timeout is None else time.monotonic() + timeout
        shared, session, settings, is_chunk = self._shared, self._session, self._settings, chunksize > 1
        with shared.lock:
            function: Function = shared.packer.shared(shared.packer.function(fn))
            startup = shared.startups.current()

        def pack(args: tuple[Any, ...]) -> Item:
            nonlocal startup
            with shared.lock:
                try:
                    packed = shared.packer.arguments(args, {})
                except Exception as error:
                    return error
                startup = shared.startups.current()
                return packed

        def submit(item: Item, is_fed: bool) -> Future[Any]:
            if isinstance(item, Exception):
                return _failed(item)
            return session.submit(Call(settings, startup, function, item, is_chunk), is_fed)

        rows: Iterator[tuple[Any, ...]] = zip(*iterables, strict=False)
        items = iter(lambda: tuple(itertools.islice(rows, chunksize)), ()) if is_chunk else rows
        results = Map(session, submit, map(pack, items), buffersize).results(deadline, function.name, self._progress)
        return (value for chunk in results for value in chunk) if is_chunk else results

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._session.shut_down(cancel_futures)
        if wait:
            self._session.wait()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Ctrl-C ends all calls, except that those of a key go on at a server."""
        try:
            if kind is not KeyboardInterrupt:
                return self.shutdown()
        except KeyboardInterrupt:
            self._session.interrupt()
            raise
        self._session.interrupt()
