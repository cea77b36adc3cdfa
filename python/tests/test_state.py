"""A call sees the script's state as it is at `submit`, and no other call's."""

import concurrent.futures
import operator
import pathlib
import signal

import numpy
import pytest
from conftest import allow_interrupts, until

import jobspace


def test_the_script_as_it_is_now_wins_over_older_copies(world):
    script = """
        import jobspace
        SCALE, COUNT, TABLE, READ, MODEL = 1, 0, {}, {"x": 1}, None
        class Config:
            scale, loaded = 2, None
        def start():
            global MODEL
            MODEL = TABLE["k"] = Config.loaded = SCALE + READ["x"]
        def count():
            global COUNT
            COUNT += 1
            return COUNT
        with jobspace.Executor(1, local=True, initializer=start) as pool:
            made = pool.submit(lambda: Config())
            made.result()
            SCALE = READ["x"] = Config.scale = 10
            print(pool.submit(lambda _: Config.scale, made).result())
            print(*pool.submit(lambda: (SCALE, READ["x"], MODEL, TABLE["k"], Config.loaded)).result())
            print(*[pool.submit(count).result() for _ in range(4)])
    """
    assert world.run(script).splitlines() == ["10", "10 10 2 2 2", "1 1 1 1"]


def test_more_large_values_than_open_files_outlast_a_local_executor(world):
    script = """
        import resource, jobspace
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 4096))
        with jobspace.Executor(2, local=True) as pool:
            futures = [pool.submit(lambda n: bytes([n]) * 70_000, n) for n in range(160)]
        with jobspace.Executor(1, local=True) as pool:
            print(pool.submit(len, futures[7]).result())
        print(all(future.result() == bytes([n]) * 70_000 for n, future in enumerate(futures)))
    """
    assert world.run(script).split() == ["70000", "True"]


def test_short_calls_that_leak_reach_the_limit_of_memory(local):
    def leak():
        import sys

        vars(sys).setdefault("leaked", []).append(b"x" * (1 << 20))

    pool = local.options(memory="100M")
    failure = next(filter(None, (pool.submit(leak).exception() for _ in range(1000))))
    assert failure.cause == "memory"


def test_a_key_refuses_what_it_cannot_compare(world):
    world.write("plugin.py", "VALUE = 1")
    script = """
        import importlib, jobspace
        with jobspace.Executor(1, local=True, key="k") as pool:
            print(pool.submit(lambda: importlib.import_module("plugin").VALUE).exception())
            print(pool.submit(lambda: importlib.import_module("fractions").__name__).result())
    """
    refusal, other = world.run(script).splitlines()
    assert "add `import plugin` to your script" in refusal
    assert other == "fractions"
    with pytest.raises(ValueError, match="cannot tell whether file://"):
        jobspace.Executor(local=True, key="k", input=f"file://{world.folder}/plugin.py")


def test_a_key_tells_apart_where_each_future_stands(local):
    a, b = local.submit(abs, 1), local.submit(abs, 2)
    for middle in (a, b):
        with jobspace.Executor(1, local=True, key="k") as pool:
            assert pool.submit(lambda *values: values, a, middle, b).result() == (1, middle.result(), 2)


@pytest.mark.parametrize("key", [None, "k"])
def test_one_ctrl_c_is_enough_while_the_server_is_down(served, key):
    script = served.start(
        f"""
        import os, time, jobspace
        with jobspace.Executor(key={key!r}) as pool:
            os.kill({served.server.pid}, 9)
            future = pool.submit(abs, 1)
            print("sent", file=open("sent", "w"), flush=True)
            future.result()
        """,
        preexec_fn=allow_interrupts,
    )
    until("the call is submitted", lambda: served.read("sent"))
    script.send_signal(signal.SIGINT)
    assert script.wait(60) == -signal.SIGINT


def test_an_executor_ends_when_its_local_server_has_died(world):
    with pytest.raises((jobspace.Error, concurrent.futures.BrokenExecutor)), jobspace.Executor(1, local=True) as pool:
        server = pool._session._local._process
        server.kill()
        server.wait()
        pool.submit(abs, -1).result()


@pytest.mark.timeout(120)
def test_a_request_does_not_wait_for_a_local_server_that_has_died(local):
    server = local._session._local
    server._process.kill()
    server._process.wait()
    with pytest.raises(jobspace.Error):
        server.connection.takers()


def test_writes_to_a_mapped_file_are_refused_and_not_lost(local, world):
    mapped = numpy.memmap(world.folder / "mapped", float, "w+", shape=4)
    mapped[:] = 2
    assert local.submit(sum, mapped).result() == 8
    for array in mapped, numpy.asarray(mapped)[1:]:
        assert "read-only" in str(local.submit(operator.setitem, array, 0, 1).exception())


def test_a_call_gets_its_inputs_as_they_are_at_submit(local, world):
    world.write("folder/in.txt", "")
    pool = local.options(input="folder")
    for text in "one", "second":
        world.write("folder/in.txt", text)
        assert pool.submit(pathlib.Path("folder/in.txt").read_text).result() == text


def test_a_module_that_is_edited_after_its_import_does_not_run_as_edited(world):
    world.write("model.py", "def f(): return 1")
    script = """
        import jobspace, model
        with jobspace.Executor(1, local=True) as pool:
            open("model.py", "w").write("def f(): return 999")
            print(pool.submit(model.f).result())
        try:
            jobspace.Executor(1, local=True)
        except jobspace.Error as error:
            print(error)
    """
    value, refusal = world.run(script).splitlines()
    assert value == "1"
    assert "model.py has changed since it was imported" in refusal


def test_a_key_notices_zipped_modules_and_the_variables_that_are_named(world):
    world.write("reader.py", "import os\ndef read(): return os.environ['OTHER']")
    script = """
        import functools, os, sys, zipfile, jobspace, reader
        number, os.environ["SEED"], os.environ["OTHER"] = sys.argv[1:]
        with zipfile.ZipFile("z.zip", "w") as archive:
            archive.writestr("zipped.py", f"def f(): return {number}")
        sys.path.insert(0, os.path.abspath("z.zip"))
        import zipped
        @functools.cache
        def seed(depth):
            return seed(depth - 1) if depth else os.getenv("SEED")
        with jobspace.Executor(1, local=True, key="k") as pool:
            print(pool.submit(zipped.f).result(), pool.submit(seed, 2).result(), pool.submit(reader.read).result())
    """
    for given in "111", "211", "221", "222":
        assert world.run(script, *given).split() == list(given)


def test_a_file_that_a_worker_keeps_open_loses_nothing(remote):
    def log(number):
        import logging

        logging.basicConfig(filename="run.log", level=logging.INFO)
        logging.info("call %s", number)

    for number in range(3):
        future = remote.submit(log, number)
        future.result()
        assert f"call {number}" in (future.folder / "run.log").read_text()
