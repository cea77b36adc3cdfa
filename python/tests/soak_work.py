"""The soak test's client. It runs four kinds of work until its input ends, and checks every result.

It prints a line of JSON for each round, and exits at the first fault.
"""

import base64
import collections
import contextlib
import hashlib
import itertools
import json
import os
import pathlib
import random
import signal
import sys
import tempfile
import threading
import time
import traceback

import jobspace

# Each kind of work begins a round this often, which sets the load.
ROUND_SECONDS = 1.0
# Files of up to 8 KiB travel inside messages, and larger ones through the file store.
SIZES = [0, 100, 8_000, 8_400, 40_000, 300_000]
# Only SIGKILL is retried, so that no other failure is hidden. The same job may be hit again and again.
RECOVERY = {"retry_on": "137", "retries": 100, "retry_delay": "100ms", "retry_backoff": 1, "lost_retries": 100}


def pass_traps(kind):
    """Stops this process if the test wants a job of this kind or on this taker, and leaves it the process's id."""
    traps = os.environ["SOAK_TRAPS"]
    for name in kind, os.environ["SOAK_TAKER"]:
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{traps}/{name}", f"{traps}/{os.getpid()}.pid")
            os.kill(os.getpid(), signal.SIGSTOP)


def pass_traps_in_shell(kind):
    return (
        f'for name in {kind} "$SOAK_TAKER"; do if test -e "$SOAK_TRAPS/$name" &&'
        ' mv "$SOAK_TRAPS/$name" "$SOAK_TRAPS/$$.pid" 2>/dev/null; then kill -STOP $$; fi; done'
    )


# The jobs append before and after the traps, so a killed attempt's output would show as too short or too long.
COMMAND = f"tr a-f A-F <{{}} >>out; echo begun; {pass_traps_in_shell('commands')}; echo end >>out; sha256sum <{{}}"

WORKFLOW = f"""
[[step]]
name = "split"
input = "numbers"
command = '''split -l 1500 numbers piece-; {pass_traps_in_shell("workflow")}'''

[[step]]
name = "negate"
each-file = "step:split/piece-*"
command = '''sed s/^/-/ {{}} >>part; {pass_traps_in_shell("workflow")}; echo 0 >>part'''

[[step]]
name = "join"
input = "step:negate/part"
command = '''cat negate/*/part >>all; {pass_traps_in_shell("workflow")}; echo end >>all'''
"""


def expect(what, found, wanted):
    assert found == wanted, f"{what} is {found!r:.2000}, and not {wanted!r:.2000}"


def finished_jobs(batch):
    """In the order in which they end, since that stream must resume at the right place after a restart."""
    jobs = sorted(batch.results(ordered=False), key=lambda job: job.index)
    for job in jobs:
        assert job.succeeded, job.info
    return jobs


def commands(client, chance):
    for number in itertools.count():
        texts = [chance.randbytes(size // 2).hex().encode() for size in chance.sample(SIZES, len(SIZES))]
        with tempfile.TemporaryDirectory(dir=".") as folder:
            paths = [pathlib.Path(os.path.relpath(folder), str(index)) for index in range(len(texts))]
            for path, text in zip(paths, texts, strict=True):
                path.write_bytes(text)
            batch = client.submit(COMMAND, shell=True, each_file=paths, name=f"commands-{number}", **RECOVERY)
        jobs = finished_jobs(batch)
        expect(f"the list of batch {batch}", [job.index for job in jobs], list(range(1, len(texts) + 1)))
        for job, text in zip(jobs, texts, strict=True):
            expect(f"the output of {job}", job.stdout, f"begun\n{hashlib.sha256(text).hexdigest()}  -\n")
            expect(f"the list of files of {job}", job.files, ["out"])
            expect(f"the file of {job}", job.read("out"), text.upper() + b"end\n")
        yield len(jobs)


def workflow(client, chance):
    for number in itertools.count():
        pieces = [[chance.randrange(1, 10**6) for _ in range(1500)] for _ in range(chance.randint(2, 4))]
        with tempfile.TemporaryDirectory(dir=".") as folder:
            pathlib.Path(folder, "numbers").write_text("".join(f"{each}\n" for piece in pieces for each in piece))
            pathlib.Path(folder, "flow.toml").write_text(WORKFLOW)
            batch = client.submit(pathlib.Path(folder, "flow.toml"), name=f"workflow-{number}", **RECOVERY)
        jobs = finished_jobs(batch)
        steps = {step: [job for job in jobs if job.step == step] for step in ("split", "negate", "join")}
        parts = ["".join(f"{-each}\n" for each in [*piece, 0]).encode() for piece in pieces]
        # The server lists the pieces in a job of its own.
        expect(f"the count of jobs of batch {batch}", len(jobs), len(pieces) + 3)
        expect(f"the count of pieces of batch {batch}", [len(job.files) for job in steps["split"]], [len(pieces)])
        expect(f"the fan-out of batch {batch}", [job.read("part") for job in steps["negate"]], parts)
        expect(f"the join of batch {batch}", [job.read("all") for job in steps["join"]], [b"".join(parts) + b"end\n"])
        yield len(jobs)


def add_up(start, count):
    pass_traps("calls")
    return sum(range(start, start + count))


def reverse(data):
    pass_traps("calls")
    return bytes(reversed(data))


def combine(sums, data):
    pass_traps("calls")
    return sum(sums), hashlib.sha256(data).hexdigest()


def calls(pool, chance):
    made = collections.Counter()
    while True:
        spans = [(chance.randrange(10**12), chance.randrange(1000)) for _ in range(20)]
        data = chance.randbytes(chance.choice(SIZES))
        sums, turned = [pool.submit(add_up, *span) for span in spans], pool.submit(reverse, data)
        combined = pool.submit(combine, sums, turned)
        wanted = [count * (2 * start + count - 1) // 2 for start, count in spans]
        expect("the dependent call", combined.result(), (sum(wanted), hashlib.sha256(data[::-1]).hexdigest()))
        expect("the list of sums", [future.result() for future in sums], wanted)
        expect("the reversed data", turned.result(), data[::-1])
        # A call that was sent twice would leave a gap among the jobs' indexes.
        ids = sorted(tuple(map(int, future.job_id.split("."))) for future in [*sums, turned, combined])
        for batch, index in ids:
            made[batch] += 1
            expect(f"the next index in batch {batch}", index, made[batch])
        yield len(ids)


def service(client, chance):
    root = client.service("root", **RECOVERY)
    while True:
        sizes = [10] * 19 + [chance.choice(SIZES[:-1]) // 2]
        cases = [(chance.randrange(10**7), chance.randbytes(size)) for size in sizes]
        futures = [root(square=number * number, text=data.hex()) for number, data in cases]
        for future, (number, data) in zip(futures, cases, strict=True):
            expect("an answer", future.result(), {"root": number, "text": base64.b16encode(data).decode()})
        yield len(futures)


def repeat(kind, rounds, ending):
    try:
        while True:
            # One round begins after the end, to show that everything still works after the last kill.
            began, is_last = time.monotonic(), ending.is_set()
            report = {"kind": kind, "results": next(rounds), "seconds": time.monotonic() - began}
            os.write(1, f"{json.dumps(report)}\n".encode())
            if is_last:
                return
            ending.wait(began + ROUND_SECONDS - time.monotonic())
    except BaseException:
        traceback.print_exc()
        # An orderly exit would wait for the other kinds of work.
        os._exit(1)


def drive(seed):
    client, ending = jobspace.Client(), threading.Event()
    with jobspace.Executor(client=client, **RECOVERY) as pool:
        threads = []
        for work, means in (commands, client), (calls, pool), (service, client), (workflow, client):
            rounds = work(means, random.Random(f"{seed} {work.__name__}"))
            threads.append(threading.Thread(target=repeat, args=(work.__name__, rounds, ending)))
            threads[-1].start()
        sys.stdin.read()
        ending.set()
        for thread in threads:
            thread.join()


if __name__ == "__main__":
    drive(sys.argv[1])
