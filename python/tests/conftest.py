"""Starts real servers, takers and scripts. The programs are those on PATH."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time

import pytest

import jobspace


def until(what, probe):
    deadline = time.monotonic() + 120
    while not (found := probe()):
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.02)
    return found


def allow_interrupts():
    """A shell starts its background commands with SIGINT ignored, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class World:
    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        self.server = None
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = free.getsockname()[1]

    def spawn(self, *command, log="log", **options):
        with open(self.folder / log, "a") as file:
            self.processes.append(subprocess.Popen(command, stderr=file, **options))
        return self.processes[-1]

    def start_server(self, *options):
        if self.server:
            self.server.kill()
            self.server.wait()
        self.server = self.spawn("space-server", "--listen", f"127.0.0.1:{self.port}", *options, log="server.log")
        until("the server is ready", lambda: subprocess.run(["space", "ready"], capture_output=True).returncode == 0)

    def taker(self, name="lab", site="", cpus=2, prefix=()):
        joins = self.read(f"{name}.log").count("connected")
        config = self.write(f"{name}.site", site)
        options = ["--name", name, "--cpus", str(cpus), "--config", config]
        taker = self.spawn(*prefix, "job-taker", *options, log=f"{name}.log")
        until("the taker joins", lambda: self.read(f"{name}.log").count("connected") > joins)
        return taker

    def space(self, *words):
        done = subprocess.run(["space", "--json", *words], capture_output=True, text=True, check=True)
        return [json.loads(line) for line in done.stdout.splitlines()]

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return str(path)

    def read(self, name):
        path = self.folder / name
        return path.read_text() if path.exists() else ""

    def lines(self, name, count):
        return until(f"{name} has {count} lines", lambda: len(found := self.read(name).split()) >= count and found)

    def start(self, text, *arguments, **options):
        script = self.write("script.py", text)
        return self.spawn(sys.executable, script, *arguments, log="script.log", stdout=subprocess.PIPE, **options)

    def run(self, text, *arguments):
        script = self.start(text, *arguments)
        printed = script.communicate(timeout=200)[0].decode()
        assert script.returncode == 0, self.read("script.log")
        return printed

    def stored_bytes(self):
        return sum(path.stat().st_size for path in self.folder.glob("share/jobspace/files/**/*") if path.is_file())


@pytest.fixture
def world(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("SPACE_")]:
        monkeypatch.delenv(name)
    for name, folder in [("XDG_DATA_HOME", "share"), ("XDG_STATE_HOME", "state"), ("TMPDIR", "tmp")]:
        (tmp_path / folder).mkdir()
        monkeypatch.setenv(name, str(tmp_path / folder))
    # A module that is rewritten within a second would be loaded from its old bytecode.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.chdir(tmp_path)
    world = World(tmp_path)
    yield world
    for process in reversed(world.processes):
        process.kill()
        process.wait()


@pytest.fixture
def served(world):
    world.start_server()
    return world


@pytest.fixture
def local(world):
    with jobspace.Executor(local=True, max_workers=2) as pool:
        yield pool


@pytest.fixture
def remote(served):
    served.taker()
    with jobspace.Executor() as pool:
        yield pool
