"""Finding the calls of an earlier run."""

import collections
import os
import time

import pytest
from conftest import until

import jobspace

SCRIPT = """
    import dataclasses, os, sys, time, typing, helper, jobspace
    T, HERE = typing.TypeVar("T"), os.getcwd()
    @dataclasses.dataclass
    class Box(typing.Generic[T]):
        value: T
    def work(number, words):
        while number >= 20 and not os.path.exists(f"{HERE}/go"):
            time.sleep(0.01)
        with open(f"{HERE}/runs", "a") as file:
            print(number, file=file)
        return Box(helper.scale * number + len(words) + ("a" in {"a", "b", "c"}))
    with jobspace.Executor(local=sys.argv[1] == "local", key="study") as pool:
        futures = [pool.submit(work, number, {"x", "y", "z"}) for number in range(20)]
        for future in futures:
            future.result()
        # Calls need not start in order, so those that block could take both cores before an earlier one has run.
        futures += [pool.submit(work, number, {"x", "y", "z"}) for number in range(20, 30)]
        while not futures[-1].job_id:
            time.sleep(0.01)
        open("half", "w").write("done")
        total = pool.submit(lambda boxes: Box(sum(box.value for box in boxes)), futures).result()
    print(type(total) is Box, total.value)
"""


@pytest.mark.parametrize("place", ["local", "server"])
def test_no_finished_call_runs_again_after_everything_was_killed(world, place):
    world.write("helper.py", "scale = 1")
    if place == "server":
        world.start_server("--lease", "2s")
        taker = world.taker()
    script = world.start(SCRIPT, place)
    world.lines("half", 1)
    if place == "server":
        victims = [script.pid, world.server.pid, taker.pid]
    else:
        with open(f"/proc/{script.pid}/task/{script.pid}/children") as children:
            victims = [script.pid, int(children.read())]
    for pid in victims:
        os.kill(pid, 9)
    until("the workers have died", lambda: not list(world.folder.glob("tmp/job-taker-??????")))
    if place == "server":
        world.start_server("--lease", "2s")
        world.taker()
    world.write("go", "")
    for script in [SCRIPT, "\n    # Moved lines change nothing.\n" + SCRIPT]:
        assert world.run(script, place) == "True 555\n"
        assert sorted(map(int, world.read("runs").split())) == list(range(30))

    world.write("helper.py", "scale = 2")
    assert world.run(SCRIPT, place) == "True 990\n"
    assert world.run(SCRIPT.replace('"z"}', '"z", "w"}'), place) == "True 1020\n"
    assert world.run(SCRIPT.replace("+ len", "- len"), place) == "True 810\n"
    assert len(world.read("runs").split()) == 120


def test_a_running_call_is_waited_for_and_a_queued_one_gets_the_new_options(served):
    def work(number, folder=served.folder):
        with open(folder / "runs", "a") as file:
            print(number, file=file)
        while not (folder / "go").exists():
            time.sleep(0.01)
        return number

    served.taker()
    with pytest.raises(KeyboardInterrupt), jobspace.Executor(key="k") as pool:
        pool.submit(work, 1)
        stuck = pool.options(tag="nowhere").submit(work, 2)
        served.lines("runs", 1)
        until("both are sent", lambda: stuck.job_id)
        raise KeyboardInterrupt
    with jobspace.Executor(key="k") as pool:
        futures = [pool.submit(work, number) for number in (1, 2)]
        served.lines("runs", 2)
        served.write("go", "")
    assert [(future.result(), future.job_id) for future in futures] == [(1, "1.1"), (2, "2.1")]
    assert served.read("runs") == "1\n2\n"


def test_equal_calls_stay_apart_and_failed_ones_run_again(served):
    def run(count):
        with jobspace.Executor(key="k") as pool:
            failing = pool.submit(os.stat, served.folder / "data")
            return [future.result() for future in [pool.submit(os.urandom, 9) for _ in range(count)]], failing

    served.taker()
    first, failing = run(1000)
    assert len(set(first)) == 1000
    assert isinstance(failing.exception(), FileNotFoundError)
    served.write("data", "")
    second, failing = run(1001)
    assert (second[:1000], failing.exception()) == (first, None)
    assert collections.Counter(status["jobs"] for status in served.space("status")) == {1001: 1, 2: 1}


def test_a_call_is_new_if_its_parent_or_input_has_changed(served):
    def run():
        with jobspace.Executor(key="k", input="data") as pool:
            parent = pool.submit(lambda: os.urandom(9) + open("data", "rb").read())  # noqa: SIM115
            child = pool.submit(bytes, parent)
        assert child.result() == parent.result()
        return parent

    served.taker()
    served.write("data", "a")
    first = run()
    assert run().result() == first.result()
    served.space("purge", first.job_id)
    assert run().result() != first.result()
    served.write("data", "b")
    assert run().result().endswith(b"b")


def test_an_executor_outlasts_its_server_and_its_batch(remote, world):
    assert remote.submit(abs, -1).result() == 1
    world.server.kill()
    futures = [remote.submit(abs, -number) for number in range(100)]
    world.start_server()
    assert [future.result() for future in futures] == list(range(100))
    world.space("close", "1")
    assert remote.submit(os.getenv, "SPACE_JOB_ID").result() == "2.1"
