"""A call sees the script's state as it is at `submit`, and no other call's."""

import signal

import pytest
from conftest import until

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
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    until("the call is submitted", lambda: served.read("sent"))
    script.send_signal(signal.SIGINT)
    assert script.wait(60) == -signal.SIGINT
