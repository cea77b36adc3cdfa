"""Four kinds of work run together while processes are killed. `soak_work.py` makes the work and checks its results.

SOAK_SECONDS sets the length, which is 3600 for a release, and SOAK_SEED the schedule. `pytest -s` shows the summary.
"""

import collections
import contextlib
import json
import os
import pathlib
import random
import signal
import statistics
import subprocess
import sys
import time

import pytest
from conftest import until

SECONDS = float(os.environ.get("SOAK_SECONDS", 15))
SEED = os.environ.get("SOAK_SEED", "1")
# The mean pause between two kills.
PAUSE_SECONDS = min(SECONDS / 15, 10)
# A killed process starts afresh, so the server is left alone after this share of the time.
SERVER_KILLS_END = 0.4
# In a shorter run the server is meant to grow: it keeps replies for ten minutes, and opens sled at the first merge.
LEVEL_FROM_SECONDS = 1800
GROWTH = 1.15
# One more worker or a few connections are more than 15% of a process's open files.
SPARE_FILES = 8
# Both times are far longer than a busy machine stalls a client.
SERVER_OPTIONS = ["--retain", "90s", "--lease", "60s"]

WORK = pathlib.Path(__file__).with_name("soak_work.py")
KINDS = ["commands", "calls", "service", "workflow"]
STEADY, MORTAL = "steady", ["first", "second"]
# A kind of work or a taker's name stands for the process of one of its jobs.
VICTIMS = ["server", "taker", *KINDS, STEADY]

SERVICE = """
    import contextlib, json, os, signal, sys

    traps = os.environ["SOAK_TRAPS"]
    for line in sys.stdin:
        call = json.loads(line)
        for name in "service", os.environ["SOAK_TAKER"]:
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{traps}/{name}", f"{traps}/{os.getpid()}.pid")
                os.kill(os.getpid(), signal.SIGSTOP)
        print(json.dumps({"root": round(call["square"] ** 0.5), "text": call["text"].upper()}))
"""

SITE = """
    cache = "16M"
    env = {{ SOAK_TRAPS = {traps}, SOAK_TAKER = "{name}" }}

    [services.root]
    command = [{python}, "service.py"]
    resident = true
    inputs = {{ square = "int", text = "string" }}
    outputs = {{ root = "int", text = "string" }}
"""


def status(pid):
    """It is empty if the process is gone."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        lines = pathlib.Path(f"/proc/{pid}/status").read_text().splitlines()
        return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    return {}


def ancestors(pid):
    while pid := int(status(pid).get("PPid", [0])[0]):
        yield pid


def disk_bytes(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.stat(os.path.join(parent, name)).st_blocks * 512
    return total


class Soak:
    def __init__(self, world):
        self.world, self.chance, self.traps = world, random.Random(SEED), world.folder / "traps"
        self.kills = collections.Counter()
        # For each process and measure, the samples of each sixth of the time.
        self.samples = collections.defaultdict(lambda: [[] for _ in range(6)])
        self.traps.mkdir()
        world.write("service.py", SERVICE)
        world.start_server(*SERVER_OPTIONS)
        self.takers = {name: self.start_taker(name) for name in [STEADY, *MORTAL]}
        with open(world.folder / "rounds", "w") as rounds:
            self.driver = world.spawn(
                sys.executable, WORK, SEED, log="driver.log", stdin=subprocess.PIPE, stdout=rounds
            )
        job = self.catch(STEADY)
        self.spawner = next(pid for pid in ancestors(job) if status(pid)["Name"] == ["job-spawner"])
        os.kill(job, signal.SIGCONT)
        self.began = time.monotonic()

    def start_taker(self, name):
        paths = {"traps": self.traps, "python": sys.executable}
        site = SITE.format(name=name, **{key: json.dumps(str(path)) for key, path in paths.items()})
        return self.world.taker(name, site)

    def progress(self):
        return (time.monotonic() - self.began) / SECONDS

    def assert_all_run(self):
        processes = {"driver": self.driver, "server": self.world.server, **self.takers}
        for name, process in processes.items():
            assert process.poll() is None, f"{name} has ended by itself:\n{self.world.read(f'{name}.log')[-8000:]}"

    def catch(self, name):
        """Has a job of this kind or on this taker stop halfway, so that a kill meets running work at any load."""

        def stopped_job():
            self.assert_all_run()
            for mark in self.traps.glob("*.pid"):
                pid = int(mark.stem)
                is_ours = {taker.pid for taker in self.takers.values()} & set(ancestors(pid))
                if not is_ours:
                    # The job of a killed taker can spring the trap just before it dies.
                    mark.rename(self.traps / name)
                elif status(pid).get("State", [""])[0] == "T":
                    mark.unlink()
                    return pid
            return None

        (self.traps / name).touch()
        return until(f"a job stops at the trap {name!r}", stopped_job)

    def stay_down(self):
        time.sleep(self.chance.uniform(0, PAUSE_SECONDS / 2))

    def kill(self, victim):
        if victim == "server":
            job = self.catch(self.chance.choice(KINDS))
            self.world.server.kill()
            # Its result then has to wait in the spool.
            os.kill(job, signal.SIGCONT)
            self.stay_down()
            self.world.start_server(*SERVER_OPTIONS)
        elif victim == "taker":
            name = self.chance.choice(MORTAL)
            job = self.catch(name)
            self.takers[name].kill()
            self.takers[name].wait()
            until("the job has died with its taker", lambda: status(job).get("State", ["Z"])[0] == "Z")
            self.stay_down()
            self.takers[name] = self.start_taker(name)
        else:
            os.kill(self.catch(victim), signal.SIGKILL)
        self.kills[victim] += 1

    def schedule(self):
        """Each victim comes once in each turn, and the first turn is completed however slow the machine is."""
        yield "server"
        yield from self.chance.sample(VICTIMS[1:], len(VICTIMS) - 1)
        while True:
            for victim in self.chance.sample(VICTIMS, len(VICTIMS)):
                if self.progress() >= 1:
                    return
                if victim != "server" or self.progress() + 2 * PAUSE_SECONDS / SECONDS < SERVER_KILLS_END:
                    yield victim

    def sample(self):
        self.assert_all_run()
        sixth = min(int(self.progress() * 6), 5)
        pids = {
            "server": self.world.server.pid,
            "steady taker": self.takers[STEADY].pid,
            "its spawner": self.spawner,
            "driver": self.driver.pid,
        }
        for name, pid in pids.items():
            self.samples[name, "MB"][sixth].append(int(status(pid)["VmRSS"][0]) * 1024 / 1e6)
            self.samples[name, "open files"][sixth].append(len(os.listdir(f"/proc/{pid}/fd")))
        self.samples["data folder", "MB on disk"][sixth].append(disk_bytes(self.world.folder / "share") / 1e6)

    def assert_no_batch_is_doubled(self):
        """The driver would not notice a twin that a repeated submission has made."""
        names = collections.Counter(batch.get("name") or "" for batch in self.world.space("status"))
        assert not [name for name, count in names.items() if name.startswith(("commands-", "workflow-")) and count > 1]

    def finish(self):
        self.driver.stdin.close()
        until("the driver has all its results", lambda: self.driver.poll() is not None)
        assert self.driver.returncode == 0, self.world.read("driver.log")
        self.assert_no_batch_is_doubled()
        self.world.server.terminate()
        self.world.server.wait()

    def rounds(self, kind):
        return [each for each in map(json.loads, self.world.read("rounds").splitlines()) if each["kind"] == kind]

    def print_summary(self):
        print(f"\n{time.monotonic() - self.began:.0f} s with the seed {SEED}")
        for kind in KINDS:
            rounds = self.rounds(kind)
            results = sum(each["results"] for each in rounds)
            longest = max((each["seconds"] for each in rounds), default=0)
            print(f"{kind}: {results} right results in {len(rounds)} rounds, of which the longest took {longest:.1f} s")
        for victim in VICTIMS:
            what = victim if victim in ("server", "taker") else f"a job's process ({victim})"
            print(f"kills of {what}: {self.kills[victim]}")
        print("The median in each sixth of the time:")
        for (name, measure), sixths in self.samples.items():
            medians = (f"{statistics.median(sixth):.1f}" if sixth else "-" for sixth in sixths)
            print(f"{name + ', ' + measure:26}", *(f"{median:>7}" for median in medians))


@pytest.mark.timeout(SECONDS + 900)
def test_results_stay_right_and_memory_levels_off_while_processes_are_killed(world):
    soak = Soak(world)
    try:
        for victim in soak.schedule():
            time.sleep(PAUSE_SECONDS * soak.chance.uniform(0.5, 1.5))
            soak.sample()
            soak.assert_no_batch_is_doubled()
            soak.kill(victim)
        soak.finish()
    finally:
        soak.print_summary()

    check = subprocess.run(["space-server", "check"], capture_output=True, text=True)
    assert check.returncode == 0, check.stdout + check.stderr
    assert all(soak.kills[victim] for victim in VICTIMS)
    assert all(soak.rounds(kind) for kind in KINDS)
    if SECONDS >= LEVEL_FROM_SECONDS:
        # The store gives back its disk space only in large steps, so that is shown but not asserted.
        del soak.samples["data folder", "MB on disk"]
        for (name, measure), sixths in soak.samples.items():
            # Between neighbouring sixths, even steady growth would stay within the allowance.
            before, last = map(statistics.median, (sixths[-3], sixths[-1]))
            allowed = max(before * GROWTH, before + SPARE_FILES if measure == "open files" else 0)
            assert last <= allowed, f"{name} has grown from {before} to {last} {measure}"
