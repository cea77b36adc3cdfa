"""What a call is given, and what comes back."""

import asyncio
import concurrent.futures
import ctypes
import errno
import functools
import itertools
import os
import signal
import subprocess
import threading
import time

import numpy
import pytest
from conftest import allow_interrupts, until

import jobspace


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)


def test_calls_share_warm_workers_and_are_ordinary_jobs(remote, world):
    futures = [remote.submit(lambda: (os.getpid(), os.environ["SPACE_JOB_ID"])) for _ in range(50)]
    processes, ids = zip(*(future.result() for future in futures), strict=True)
    assert len(set(processes)) <= 2
    assert list(ids) == [future.job_id for future in futures] == [f"1.{index}" for index in range(1, 51)]
    assert [job["outcome"] for job in world.space("jobs", "1")] == ["SUCCEEDED"] * 50


def test_asyncio_callbacks_and_wait(local):
    async def main():
        return await asyncio.gather(asyncio.wrap_future(local.submit(bytes, 100_000)), local_loop())

    async def local_loop():
        return await asyncio.get_running_loop().run_in_executor(local, pow, 2, 5)

    assert asyncio.run(main()) == [bytes(100_000), 32]
    chained = concurrent.futures.Future()
    local.submit(abs, -1).add_done_callback(lambda done: chained.set_result(local.submit(str, done.result())))
    assert chained.result().result() == "1"


def test_a_script_sends_its_functions_classes_and_modules(served):
    served.taker()
    served.write("helper.py", "def twice(x):\n    from package.late import two\n    return two * x")
    served.write("package/late.py", "from .deep import two")
    served.write("package/deep.py", "two = 2")
    served.write("lazy.py", "word = 'lazy'")
    printed = served.run("""
        import dataclasses, enum, importlib, os, shutil, helper, jobspace
        class Kind(enum.Enum): A = 1
        @dataclasses.dataclass
        class Point:
            x: int
            def scaled(self): return self.x * scale
        def late():
            import lazy
            return lazy.word
        def times(x): return x * scale
        with jobspace.Executor() as pool:
            futures = []
            for scale in (1, 2, 3):
                futures += [pool.submit(times, 10), pool.submit(times, 1)]
            print([future.result() for future in futures])
            point, kind = pool.submit(lambda: (Point(helper.twice(2)), Kind.A)).result()
            scale = 5
            print(point == Point(4), kind is Kind.A, point.scaled(), pool.submit(late).result())
            shutil.rmtree("package")
            open("helper.py", "w").write("def twice(x): return 'new'")
            print(pool.options(env={"OTHER": "worker"}).submit(helper.twice, 4).result())
            importlib.reload(helper)
            print(pool.submit(helper.twice, 4).result())
    """)
    assert printed == "[10, 1, 20, 2, 30, 3]\nTrue True 20 lazy\n8\nnew\n"


def test_no_call_sees_what_another_or_the_caller_has_changed(local):
    def counter():
        count = 0

        def step():
            nonlocal count
            count += 1
            return count

        return step

    def grow(items):
        items.append(0)
        return len(items)

    def double(array):
        array *= 2
        return array.sum()

    items, array, step = [], numpy.ones(100_000), counter()
    futures = [local.submit(*call) for call in [(step,), (functools.partial(grow, items),), (double, array)] * 5]
    items.append(1)
    array[:] = 0
    assert [future.result() for future in futures] == [1, 1, 200_000] * 5
    assert local.submit(double, array).result() == 0
    nodes = [[number] for number in range(20_000)]
    assert local.submit(lambda one, all: one is all[7], nodes[7], nodes).result()


def test_an_initializer_sets_the_globals_of_a_script(world):
    printed = world.run("""
        import jobspace
        model, cache = None, {}
        def load(name):
            global model, fresh
            model = fresh = cache["name"] = name
        def use(x): return model, fresh, cache["name"], x
        with jobspace.Executor(2, local=True, initializer=load, initargs=["m"]) as pool:
            print(set(pool.map(use, [1] * 9)))
    """)
    assert printed == "{('m', 'm', 'm', 1)}\n"


class Picky(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"code {code}")
        self.detail = detail


class Missing(FileNotFoundError):
    def __init__(self, name):
        super().__init__(errno.ENOENT, "gone", name)


def test_an_exception_comes_back_as_itself(local):
    def throw(make):
        raise make()

    with pytest.raises(Picky, match=r"^code 3$") as raised:
        local.submit(throw, lambda: Picky(3, detail=list(range(9000)))).result()
    assert raised.value.detail == list(range(9000))
    assert "raise make()" in str(raised.value.__cause__)
    assert "_jobspace_worker" not in str(raised.value.__cause__)
    assert str(local.submit(throw, lambda: Missing("a")).exception()) == str(Missing("a"))
    assert "lock" in local.submit(throw, lambda: Picky(1, detail=threading.Lock())).exception().detail
    assert local.submit(throw, lambda: SystemExit(4)).exception().code == 4
    assert local.submit(throw, lambda: ValueError("\udc80𝄞" * 9000)).exception().args == ("\udc80𝄞" * 9000,)
    for future in [local.submit(threading.Lock), local.submit(id, threading.Lock())]:
        assert isinstance(future.exception(), TypeError)


def test_what_a_call_prints_is_kept_with_it(local, capsys):
    def talk(number):
        print("py", number, end=" ", flush=True)
        subprocess.run(["echo", "-n", "child "])
        ctypes.CDLL(None).printf(b"c")
        os.write(2, b"e" * number * 10_000)
        return os.read(0, 1)

    futures = [local.submit(talk, number) for number in range(6)]
    assert [future.result() for future in futures] == [b""] * 6
    assert [(f.stdout, len(f.stderr)) for f in futures] == [(f"py {n} child c", n * 10_000) for n in range(6)]
    assert "py 5 child c" in capsys.readouterr().out


def test_a_call_that_crashes_or_passes_a_limit_fails_alone(local):
    def hoard():
        held = b"x" * (300 << 20)
        time.sleep(100)
        return held

    failing = [
        (local.submit(ctypes.string_at, 0), "signal", "SIGSEGV"),
        (local.submit(os._exit, 0), "exit", "gave no answer"),
        (local.options(time="300ms").submit(time.sleep, 100), "time", "time limit"),
        (local.options(memory="100M").submit(hoard), "memory", "memory limit"),
    ]
    assert list(local.map(abs, range(100))) == list(range(100))
    for future, cause, words in failing:
        assert isinstance(error := future.exception(), jobspace.CallFailed)
        assert (error.cause, words in str(error)) == (cause, True)
    attempt = local.options(retries=2, retry_delay="1ms").submit(lambda: 1 / (os.environ["SPACE_ATTEMPT"] == "3"))
    assert attempt.result() == 1


def test_cancelling(remote, world):
    busy = [remote.submit(wait_for, world.folder / "go") for _ in range(2)]
    until("both run", lambda: all(future.running() for future in busy))
    queued = remote.submit((world.folder / "ran").touch)
    child = remote.submit(str, queued)
    assert queued.cancel()
    assert concurrent.futures.wait([queued, child]).not_done == set()
    assert child.cancelled()
    assert not busy[0].cancel()
    assert busy[0].cancel(force=True)
    world.space("cancel", busy[1].job_id)
    with pytest.raises(concurrent.futures.CancelledError):
        busy[1].result()
    assert remote.submit(abs, -1).result() == 1
    assert not (world.folder / "ran").exists()


def test_large_values_are_stored_once_and_do_not_pass_through_the_caller(remote, world):
    array, table = numpy.arange(500_000), {number: str(number) for number in range(50_000)}
    futures = [remote.submit(lambda pair, t: pair[1][pair[0]] + len(t), (n, array), t=table) for n in range(20)]
    assert [future.result() for future in futures] == [50_000 + n for n in range(20)]
    assert array.nbytes < world.stored_bytes() < 1.5 * array.nbytes
    made = remote.submit(os.urandom, 5 << 20)
    sizes = remote.submit(lambda nested, other: len(nested["a"][0]) + other, {"a": [made]}, remote.submit(abs, -1))
    assert sizes.result() == (5 << 20) + 1
    assert remote.submit(functools.partial(lambda value, n: value[:n], made), 9).result()
    assert made._result is jobspace._future.NOT_LOADED
    with jobspace.Executor(local=True) as other:
        head = other.submit(lambda value: value[:100_000], made)
    assert head.result() == made.result()[:100_000]


def test_a_failure_passes_down_a_long_chain(local, world):
    future = local.submit(lambda: (wait_for("go"), 1 / 0))
    for _ in range(3000):
        future = local.submit(str, future)
    world.write("go", "")
    assert isinstance(future.exception(), ZeroDivisionError)


def test_a_job_is_purged_with_its_future_and_its_files_are_sent_again(remote, world):
    def count():
        return world.space("status", "1")[0]["jobs"]

    world.write("data", "x" * 100_000)
    view, value = remote.options(input=["data"]), os.urandom(100_000)
    kept, dropped = remote.submit(abs, 1), view.submit(len, value)
    assert (kept.result(), dropped.result(), count()) == (1, 100_000, 2)
    del dropped
    until("the job is purged", lambda: count() == 1)
    for path in list(world.folder.glob("share/jobspace/files/**/*")):
        if path.is_file() and path.stat().st_size >= 100_000:
            path.unlink()
    assert view.submit(lambda value: len(value) + os.path.getsize("data"), value).result() == 200_000
    remote.shutdown()
    del kept
    until("the batch is gone", lambda: not world.space("status"))


@pytest.mark.parametrize("max_workers", [None, 1])
def test_a_long_lived_executor_leaves_only_the_batches_that_futures_need(served, monkeypatch, max_workers):
    def batches():
        return sorted(batch["batch"] for batch in served.space("status"))

    def call_until_batch(number):
        until("a new batch begins", lambda: pool.submit(len, os.urandom(50_000)).result() and batches()[-1] >= number)

    monkeypatch.setattr("jobspace._rotation.PURGED_CALLS", 1)
    monkeypatch.setattr("jobspace._rotation.PAUSE_SECONDS", 0)
    served.start_server("--retain", "1s")
    served.taker()
    with jobspace.Executor(max_workers) as pool:
        kept = pool.submit(bytes, 100_000)
        call_until_batch(5)
        assert batches()[0] == 1 and 2 not in batches()
        assert kept.result() == bytes(100_000)
        del kept
        call_until_batch(8)
        assert 1 not in batches()


def test_calls_after_a_result_that_could_not_be_saved_are_purged_again(remote, world, monkeypatch):
    def fail(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr("jobspace._rotation.PAUSE_SECONDS", 0)
    monkeypatch.setattr("jobspace._results.Files.save", fail)
    assert "disk is full" in str(remote.submit(lambda: open("out", "w").close()).exception())
    assert remote.submit(abs, -1).result() == 1
    jobs = {1: 1, 2: 0}
    until("the call is purged", lambda: {each["batch"]: each["jobs"] for each in world.space("status")} == jobs)


@pytest.mark.parametrize("finished_since", [0, 1, 3])
def test_after_a_restore_lost_calls_fail_and_new_ones_run(remote, world, finished_since):
    kept = [remote.submit(abs, -1)]
    kept[0].result()
    subprocess.run(["space-server", "backup", "backup"], check=True)
    kept += [remote.submit(abs, -2) for _ in range(finished_since)]
    assert all(future.result() for future in kept)
    lost = remote.submit(time.sleep, 600)
    until("it is sent", lambda: lost.job_id)
    world.server.kill()
    world.server.wait()
    os.rename("share/jobspace/store", "old")
    subprocess.run(["space-server", "restore", "backup"], check=True)
    world.start_server()
    assert "restored" in str(lost.exception())
    assert [remote.submit(abs, -number).result() for number in range(5)] == [*range(5)]


def test_after_a_restore_a_batch_is_not_taken_for_the_one_that_has_its_number(served):
    client = jobspace.Client()
    subprocess.run(["space-server", "backup", "backup"], check=True)
    lost = client.submit(["true"], open=True)
    served.server.kill()
    served.server.wait()
    os.rename("share/jobspace/store", "old")
    subprocess.run(["space-server", "restore", "backup"], check=True)
    served.start_server()
    other = client.submit(["true"], open=True)
    submissions = [lambda: client.submit(["true"], append=lost), lambda: client.submit(["true"], after=[lost])]
    for use in lost.retry, lost.jobs, lost.why, lost.cancel, lost.close, *submissions:
        with pytest.raises(jobspace.Error, match="is gone"):
            use()
    assert (other.id, other.status()["jobs"], len(client.batches())) == (lost.id, 1, 1)


def test_an_executor_keeps_to_max_workers_by_staying_in_a_batch_with_unfinished_calls(served, monkeypatch):
    monkeypatch.setattr("jobspace._rotation.PURGED_CALLS", 0)
    monkeypatch.setattr("jobspace._rotation.PAUSE_SECONDS", 0)
    with jobspace.Executor(1) as pool:
        first = pool.submit(abs, -1)
        until("it is sent", lambda: first.job_id)
        second = pool.submit(abs, -2)
        until("it is sent", lambda: second.job_id)
        served.taker()
        assert (first.result(), second.result()) == (1, 2)
        assert first.job_id.split(".")[0] == second.job_id.split(".")[0]


def test_files_that_calls_write_are_saved_and_no_other_call_sees_them(remote, world):
    def write(number):
        found = os.listdir()
        if number % 2:
            with open("out", "w") as file:
                file.write(str(number))
        return found, bytes(10_000)

    futures = [remote.submit(write, number) for number in range(8)]
    assert [future.result() for future in futures] == [([], bytes(10_000))] * 8
    assert [f.folder and (f.folder / "out").read_text() for f in futures] == [
        None,
        "1",
        None,
        "3",
        None,
        "5",
        None,
        "7",
    ]
    declared = remote.options(output="out")
    assert declared.submit(write, 1).result() == ([], bytes(10_000))
    assert "output out is missing" in str(declared.submit(write, 2).exception())


def test_files_that_are_too_many_to_list_are_saved_and_read(remote):
    def write():
        os.makedirs("d/empty")
        for number in range(10_100):
            with open(f"d/{number}", "w") as file:
                file.write(str(number))
        os.chmod("d/7", 0o755)
        return bytes(10_000)

    future = remote.submit(write)
    assert future.result() == bytes(10_000)
    assert (os.listdir(future.folder), len(os.listdir(future.folder / "d"))) == (["d"], 10_101)
    assert (future.folder / "d/10099").read_text() == "10099"
    assert [bool((future.folder / name).stat().st_mode & 0o100) for name in ("d/7", "d/8")] == [True, False]
    (job,) = jobspace.Client().batch(1).jobs()
    assert job.files[:3] == [".answer", ".answer.data", "d/0"]
    assert [job.read(f"d/{number}") for number in range(10_100)] == [b"%d" % number for number in range(10_100)]
    with pytest.raises(FileNotFoundError):
        job.read("d/10100")


def test_local_calls_run_in_the_callers_folder(local, world):
    assert local.submit(os.getcwd).result() == str(world.folder)


def test_a_long_map_reads_its_input_at_once_and_runs_it_all(world, monkeypatch):
    monkeypatch.setattr(jobspace._mapping, "WINDOW", 20)
    large = bytes(100_000)
    with jobspace.Executor(2, local=True) as pool:
        maps = [pool.map(lambda x, y: x + len(y), (k * x for x in range(100)), [large] * 100) for k in (1, 2)]
        pool.map(lambda number: open(f"ran-{number}", "w").close(), range(100))
        assert list(itertools.islice(pool.map(abs, itertools.count(), buffersize=3), 9)) == list(range(9))
        assert list(pool.map(abs, range(100), chunksize=3)) == list(range(100))
        failing = pool.map(lambda x: 1 / (x - 70), range(500))
        with pytest.raises(ZeroDivisionError):
            list(failing)
    assert [list(results) for results in maps] == [[k * x + 100_000 for x in range(100)] for k in (1, 2)]
    assert len(list(world.folder.glob("ran-*"))) == 100


@pytest.mark.parametrize("options", [{"each_file": "*"}, {"reuse": True}, {"cpu": 2}, {"cpus": 3}, {"memory": "x"}])
def test_options_that_cannot_hold_are_refused(local, options):
    with pytest.raises((jobspace.Error, TypeError, ValueError)):
        local.options(**options)


@pytest.mark.parametrize("wait", ["future.result()", "pass", "list(pool.map(time.sleep, [500]))"])
def test_ctrl_c_ends_the_wait_and_the_calls(world, wait):
    script = world.start(
        f"""
        import os, time, jobspace
        def sleep():
            print(os.getpid(), file=open("worker", "w"), flush=True)
            time.sleep(500)
        with jobspace.Executor(local=True) as pool:
            future = pool.submit(sleep)
            {wait}
        """,
        preexec_fn=allow_interrupts,
    )
    worker = world.lines("worker", 1)[0]
    script.send_signal(signal.SIGINT)
    assert script.wait(60) == -signal.SIGINT
    assert not os.path.exists(f"/proc/{worker}")
    assert not list(world.folder.glob("state/jobspace/local/*"))
