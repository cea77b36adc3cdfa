"""Which takers get calls, and how they keep their workers."""

import base64
import hashlib
import importlib.metadata
import os
import subprocess
import sys
import time
import zipfile

import pytest
from conftest import until

import jobspace

PYTHON = f"python3.{sys.version_info.minor}"


def test_the_owner_is_told_why_no_taker_fits(served, caplog):
    served.taker("closed", "applications_only = true\napplications.Echo = 'echo'")
    with jobspace.Executor() as pool:
        future = pool.submit(lambda: sys.prefix)
        until("the reason is logged", lambda: "waits" in caplog.text and PYTHON in caplog.text.partition("waits")[2])
        assert PYTHON in future.why()
        # This Python has no packages, and the call needs none.
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
        served.taker("open", f"env.PATH = '{served.folder}/bare/bin'")
        assert future.result() == f"{served.folder}/bare"


def test_idle_workers_end_and_leave_nothing(served):
    served.taker(site="worker_idle = '300ms'")
    with jobspace.Executor() as pool:
        pid, folder, temporary = pool.submit(lambda: (os.getpid(), os.getcwd(), os.environ["TMPDIR"])).result()
        until("it has ended", lambda: not any(map(os.path.exists, [f"/proc/{pid}", folder, temporary])))
        assert pool.submit(lambda: time.sleep(1) or os.getpid()).result() != pid


def test_an_idle_worker_gives_way_on_its_gpu(served):
    served.taker(site="gpus = ['0']")
    with jobspace.Executor(gpus=1) as pool:
        pid = pool.submit(os.getpid).result()
        assert pool.submit(lambda: (os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"])).result() == (pid, "0")
        check = jobspace.Client().submit(["test", "!", "-e", f"/proc/{pid}"], gpus=1)
        assert check.wait()["succeeded"] == 1


def test_setup_lines_a_prologue_and_a_wrapper(served):
    served.taker("plain", "prologue = 'echo noise; export SITE=plain'")
    served.taker("wrapped", "wrapper = ['env', 'SITE=wrapped']")
    for site, workers in [("plain", 1), ("wrapped", 3)]:
        with jobspace.Executor(site=site, app=PYTHON, setup="echo noise; cat; export A=b") as pool:
            work = lambda value: (os.getpid(), os.environ["SITE"], os.environ["A"], value)  # noqa: E731
            futures = [future for _ in range(3) if (future := pool.submit(work, bytes(99_999))).result()]
        assert {future.result()[1:] for future in futures} == {(site, "b", bytes(99_999))}
        assert len({future.result()[0] for future in futures}) == workers
        assert {future.folder for future in futures} == {None}


def test_auto_builds_the_callers_packages_at_a_site_that_has_none(served, monkeypatch):
    info = "greeting-1.dist-info"
    files = {"greeting.py": "WORD = 'hello'", f"{info}/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n"}
    files |= {f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n", f"{info}/RECORD": ""}
    digest = base64.urlsafe_b64encode(hashlib.sha256(files["greeting.py"].encode()).digest()).decode().rstrip("=")
    files[f"{info}/RECORD"] = f"greeting.py,sha256={digest},14\n"
    with zipfile.ZipFile(served.write("wheels/greeting-1-py3-none-any.whl", ""), "w") as wheel:
        for name, text in (files | {f"{info}/INSTALLER": "pip"}).items():
            wheel.writestr(name, text)
            served.write(f"site-packages/{name}", text)
    installed = list(importlib.metadata.distributions(path=[str(served.folder / "site-packages")]))
    monkeypatch.setattr(importlib.metadata, "distributions", lambda: installed)
    settings = served.write("uv.toml", f"no-index = true\noffline = true\nfind-links = ['{served.folder}/wheels']")
    served.taker(site=f"runtimes = ['uv']\nenv.UV_CONFIG_FILE = '{settings}'")

    def greet():
        import greeting

        return greeting.WORD, os.getpid(), sys.prefix

    with jobspace.Executor(environment="auto") as pool:
        first, second = (pool.submit(greet).result() for _ in range(2))
    assert first == second
    assert first[0] == "hello"
    assert first[2] != sys.prefix

    # The caller's copy is now a patched wheel of the same version.
    served.write(f"site-packages/{info}/RECORD", "greeting.py,sha256=patched,1")
    with (
        jobspace.Executor(environment="auto") as pool,
        pytest.raises(jobspace.CallFailed, match="other code for greet"),
    ):
        pool.submit(greet).result()


def test_auto_refuses_a_package_that_was_installed_from_a_file(served, monkeypatch):
    info = "site-packages/fork-1.dist-info"
    served.write(f"{info}/METADATA", "Metadata-Version: 2.1\nName: fork\nVersion: 1\n")
    served.write(f"{info}/INSTALLER", "pip")
    served.write(f"{info}/direct_url.json", '{"url": "file:///fork", "dir_info": {}}')
    installed = list(importlib.metadata.distributions(path=[str(served.folder / "site-packages")]))
    monkeypatch.setattr(importlib.metadata, "distributions", lambda: installed)
    with pytest.raises(ValueError, match="cannot describe fork"):
        jobspace.Executor(environment="auto")
