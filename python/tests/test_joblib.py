"""joblib's own tests that take a backend, from its installed package."""

import inspect

import pytest
from joblib.test import test_parallel as theirs

import jobspace
import jobspace.joblib

EXCLUDED = {
    # These look at the pool inside joblib's own backends.
    "test_error_capture",
    "test_parallel_as_context_manager",
    # These expect arrays to arrive as numpy.memmap.
    "test_auto_memmap_on_arrays_from_generator",
    "test_memmapping_leaks",
    # These pass a proxy of a multiprocessing manager, which only the children of its process may use.
    "test_dispatch_multiprocessing",
    "test_initializer_context",
    "test_initializer_parallel",
}
START = "import jobspace.joblib; jobspace.joblib.Executor = lambda: jobspace.Executor(2, local=True)\n"


@pytest.fixture(scope="module")
def executor(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        with jobspace.Executor(4, local=True) as pool:
            yield pool


@pytest.fixture(autouse=True)
def backend_on_one_executor(executor, monkeypatch):
    monkeypatch.setattr(jobspace.joblib, "Executor", lambda **options: executor)
    # Some tests run a script, which must register the backend.
    for name in ["UNPICKLABLE_CALLABLE_SCRIPT_TEMPLATE_MAIN", "UNPICKLABLE_CALLABLE_SCRIPT_TEMPLATE_NO_MAIN"]:
        monkeypatch.setattr(theirs, name, START + getattr(theirs, name))
    check = theirs.check_subprocess_call
    monkeypatch.setattr(theirs, "check_subprocess_call", lambda *a, **k: check(*a, **k | {"timeout": 120}))


def for_our_backend(test):
    """Returns a copy of the test whose backend is ours, if it is a test for any process-based backend."""
    marks = getattr(test, "pytestmark", [])
    is_backends = lambda mark: mark.name == "parametrize" and mark.args[0] == "backend"  # noqa: E731
    if not any(
        is_backends(mark) and {"loky", "multiprocessing", "threading"} & set(map(str, mark.args[1])) > {"loky"}
        for mark in marks
    ):
        return None
    copy = type(test)(test.__code__, test.__globals__, test.__name__, test.__defaults__, test.__closure__)
    ours = pytest.mark.parametrize("backend", ["jobspace"]).mark
    copy.pytestmark = [ours if is_backends(mark) else mark for mark in marks if mark.name != "thread_unsafe"]
    return copy


TESTS = {name: for_our_backend(test) for name, test in inspect.getmembers(theirs) if name.startswith("test_")}
globals().update({name: test for name, test in TESTS.items() if test and name not in EXCLUDED})


def test_most_of_them_are_run():
    assert all(TESTS[name] for name in EXCLUDED)
    assert sum(map(bool, TESTS.values())) - len(EXCLUDED) >= 20
