"""An executor's unfinished calls. The caller's threads, the sender and the receivers all meet here."""

import collections
import concurrent.futures
import threading
import weakref
from collections.abc import Callable
from typing import Any

from . import _native
from ._calls import Call, State
from ._future import Future

# The most calls in one request, and their size.
REQUEST_CALLS, REQUEST_BYTES = 2000, 4 << 20
# `submit` waits while this much is still to be sent.
QUEUED_BYTES = 256 << 20


class Pending:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._has_work, self._sent = threading.Condition(self.lock), threading.Condition(self.lock)
        # A future that its caller has dropped lives on here until it is done.
        self.futures: dict[Call, Future[Any]] = {}
        self.by_token: dict[str, Call] = {}
        self._queue: collections.deque[Call] = collections.deque()
        self._queued_bytes = 0
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        # How many maps have more calls to make.
        self._feeders = 0
        self.is_shut_down = self.is_cancelled = self.is_ended = False
        self.broken: BaseException | None = None

    def start_thread(self, work: Callable[..., None], *arguments: Any) -> None:
        thread = threading.Thread(target=work, args=arguments, name="jobspace", daemon=True)
        self._threads.add(thread)
        thread.start()

    def is_own_thread(self) -> bool:
        """Callbacks run in these threads, which must never wait for themselves."""
        return threading.current_thread() in self._threads

    def await_sending(self, is_over: Callable[[], bool], timeout: float | None = None) -> None:
        with self.lock:
            if not is_over() and not self.is_own_thread():
                self._sent.wait_for(is_over, timeout)

    def has_room(self) -> bool:
        return self._queued_bytes <= QUEUED_BYTES

    def note_sent(self) -> None:
        with self.lock:
            self._sent.notify_all()

    def await_answer(self, batch: _native.Batch) -> None:
        """Waits until the server has taken or refused what is being sent to this batch."""
        with self.lock:
            self._sent.wait_for(lambda: not self.of(batch, State.SENDING))

    def of(self, batch: _native.Batch, state: State) -> set[Call]:
        with self.lock:
            return {call for call in self.futures if call.batch is batch and call.state is state}

    def has_unfinished(self, batch: _native.Batch) -> bool:
        with self.lock:
            return any(call.batch is batch and call.state is State.SENT for call in self.futures)

    def calls(self) -> list[Call]:
        with self.lock:
            return list(self.futures)

    def broken_error(self) -> BaseException:
        error = concurrent.futures.BrokenExecutor(f"the executor cannot run calls any more: {self.broken!r}")
        error.__cause__ = self.broken
        return error

    def push(self, call: Call) -> None:
        """Queues a call for the sender. The lock must be held."""
        call.state, call.batch, call.is_adopted = State.QUEUED, None, False
        self.by_token[call.token] = call
        self._queued_bytes += call.held
        self._queue.append(call)
        if len(self._queue) == 1:
            self._has_work.notify()

    def next_to_send(self) -> list[Call] | None:
        """The next calls for one batch. None once the executor is shut down and all is done."""
        with self.lock:
            self._has_work.wait_for(
                lambda: self._queue or (self.is_shut_down and not self.futures and not self._feeders)
            )
            if not self._queue:
                self.is_ended = True
                return None
            calls: list[Call] = []
            queue, size, options = self._queue, 0, self._queue[0].settings.batch_options
            while queue and len(calls) < REQUEST_CALLS and size < REQUEST_BYTES:
                if queue[0].settings.batch_options != options:
                    break
                call = queue.popleft()
                self._queued_bytes -= call.held
                if call.state is State.QUEUED:
                    size += call.weight + (
                        0 if calls and call.kind() == calls[-1].kind() else call.description_weight()
                    )
                    call.state = State.SENDING
                    calls.append(call)
            return calls

    def take(self, call: Call) -> Future[Any] | None:
        """Returns the future to the one caller who is to complete it, and who must then call `forget`."""
        with self.lock:
            if call.state is State.DONE:
                return None
            call.state = State.DONE
            self.by_token.pop(call.token, None)
            return self.futures[call]

    def forget(self, call: Call) -> None:
        """Comes after the future's callbacks, so that `shutdown` waits for those."""
        with self.lock:
            future = self.futures.pop(call)
            future._call = future._session = None
            if self.is_shut_down and not self.futures:
                self._has_work.notify()

    def end(self, call: Call, error: BaseException | None) -> None:
        """Without an error the call is cancelled."""
        if future := self.take(call):
            try:
                future._set_cancelled() if error is None else future.set_exception(error)
            finally:
                self.forget(call)

    def count_feeders(self, change: int) -> None:
        with self.lock:
            self._feeders += change
            self._has_work.notify()

    def shut_down(self) -> None:
        with self.lock:
            self.is_shut_down = True
            self._has_work.notify()
