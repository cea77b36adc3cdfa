"""Registers the joblib backend `jobspace`.

    with joblib.parallel_config(backend="jobspace"):
        search.fit(X, y)

Further arguments of `parallel_config` are those of `Executor`, such as `local=True` or `memory="8G"`.
"""

import operator
from collections.abc import Callable
from typing import Any

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase, register_parallel_backend

from ._executor import Executor
from ._future import Future


class JobspaceBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(
        self,
        nesting_level: int | None = None,
        inner_max_num_threads: int | None = None,
        executor: Executor | None = None,
        **options: Any,
    ) -> None:
        super().__init__(nesting_level=nesting_level, inner_max_num_threads=inner_max_num_threads)
        if executor and options:
            raise TypeError("give the backend either an executor or options for one")
        self._executor, self._options = executor, options
        self._unfinished: set[Future[Any]] = set()

    def _ensure_executor(self) -> Executor:
        """One executor serves all loops, so that their workers stay warm. It ends with the backend."""
        self._executor = self._executor or Executor(**self._options)
        return self._executor

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        # With one job at a time, joblib would run the tasks in this process.
        return max(self._ensure_executor()._max_workers + 1 + (n_jobs or -1), 2 if n_jobs in (None, -1) else 1)

    def compute_batch_size(self) -> int:
        # Batches that follow the clock would differ in the next run, which would then find none of them.
        return 1 if self._ensure_executor()._key else int(super().compute_batch_size())

    def submit(self, func: Callable[[], Any], callback: Callable[[Any], None] | None = None) -> Future[Any]:
        future = self._ensure_executor().submit(operator.methodcaller("__call__"), func)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def terminate(self) -> None:
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._executor:
            calls = [call for future in self._unfinished.copy() if (call := future._call)]
            self._executor._session.cancel(calls, force=not self._executor._key)


register_parallel_backend("jobspace", JobspaceBackend)
