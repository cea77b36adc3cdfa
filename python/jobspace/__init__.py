"""Runs Python functions and commands on a laptop, a few servers or several clusters.

    with jobspace.Executor(local=True) as pool:
        squares = list(pool.map(pow, range(1000), [2] * 1000))

`Executor` is for functions, and `Client` for commands, files and tuples.
"""

from ._batch import Batch, Job
from ._client import Client
from ._executor import Executor
from ._future import Future
from ._service import File, Service
from .errors import CallFailed, Error

__all__ = ["Batch", "CallFailed", "Client", "Error", "Executor", "File", "Future", "Job", "Service"]
