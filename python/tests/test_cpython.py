"""The generic executor cases of CPython's own test suite, from Debian's libpython3.11-testsuite."""

import gc

import pytest
from test import test_concurrent_futures as theirs

import jobspace


@pytest.fixture(autouse=True)
def quick_collections(world):
    """The cases collect garbage all the time, which is slow among the libraries that other tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


class LocalExecutor(jobspace.Executor):
    def __init__(self, max_workers, **options):
        super().__init__(max_workers, local=True, **options)


class Mixin(theirs.ExecutorMixin):
    executor_type = LocalExecutor


class TestExecutor(Mixin, theirs.ExecutorTest, theirs.BaseTestCase):
    pass


class TestWait(Mixin, theirs.WaitTests, theirs.BaseTestCase):
    pass


class TestAsCompleted(Mixin, theirs.AsCompletedTests, theirs.BaseTestCase):
    pass


class TestInitializer(Mixin, theirs.InitializerMixin, theirs.BaseTestCase):
    pass


class TestFailingInitializer(Mixin, theirs.FailingInitializerMixin, theirs.BaseTestCase):
    pass


class TestShutdown(Mixin, theirs.ExecutorShutdownTest, theirs.BaseTestCase):
    @pytest.fixture(autouse=True)
    def scripts_find_the_executor(self, monkeypatch):
        """Some cases run a script that imports the executor from `concurrent.futures` by its name."""
        run = theirs.assert_python_ok
        start = "import functools, jobspace; LocalExecutor = functools.partial(jobspace.Executor, local=True)"

        def with_ours(option, script):
            script = script.replace("from concurrent.futures import LocalExecutor", start)
            return run(option, script, __isolated=False)

        monkeypatch.setattr(theirs, "assert_python_ok", with_ours)
