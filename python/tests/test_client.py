"""Commands, files, workflows and tuples."""

import contextlib
import datetime
import os
import pty
import signal
import subprocess
import sys

import nbclient
import nbformat
import pandas
import pytest
from conftest import allow_interrupts, until

import jobspace


@pytest.fixture
def client(served):
    served.taker()
    return jobspace.Client()


def test_a_sweep_with_files(client, world):
    for name in ["ligands/a b.txt", "ligands/c.txt", "receptor"]:
        world.write(name, name)
    os.chmod(world.write("dock.sh", '#!/bin/sh\ncat "$1" receptor >out; echo "{\\"n\\": $(wc -c <out)}"'), 0o755)
    for files in ["ligands/*.txt", ["ligands/a b.txt", "ligands/c.txt"]]:
        batch = client.submit(["./dock.sh", "{}"], each_file=files, input=["receptor"], time="20m")
        jobs = [(job.values, job.outcome, job.stdout, job.read("out")) for job in batch.results()]
        assert jobs[1] == ({"": "ligands/c.txt"}, "SUCCEEDED", '{"n": 21}\n', b"ligands/c.txtreceptor")
        assert pandas.DataFrame(batch.table())["n"].tolist() == [23, 21]
    batch.fetch("saved", pattern="{/.}")
    assert world.read("saved/c/out") == "ligands/c.txtreceptor"


def test_python_values_become_options(client):
    options = {"range": range(1, 6, 2), "param": {"p": ["x", 0.5]}, "env": {"A": "a=b"}}
    batch = client.submit("echo {} {p} $A", shell=True, time=datetime.timedelta(minutes=1), **options)
    assert [job.stdout for job in batch.results()] == [f"{n} {p} a=b\n" for n in (1, 3, 5) for p in ("x", 0.5)]
    later = client.submit(["echo", "{}"], each_line=["-a", "b\nc"], after=batch)
    assert [job.stdout for job in later.results()] == ["-a\n", "b\nc\n"]
    with pytest.raises(ValueError, match="comma"):
        client.submit(["true"], param={"p": ["a,b"]})
    with pytest.raises(jobspace.Error, match="--memry"):
        client.submit(["true"], memry="1G")
    with pytest.raises(jobspace.Error, match="shell=True"):
        client.submit("echo hello")


def test_workflows_open_batches_data_and_retries(client, world):
    client.put_data("words", world.write("words", "one\n"))
    flow = """
        [[step]]
        name = 'a'
        command = ['cat', 'words']
        input = ['data:words']
        [[step]]
        name = 'b'
        after = ['a']
        command = ['false']
    """
    batch = client.submit(world.write("flow.toml", flow), name="flow")
    assert [(job.step, job.succeeded, job.stdout) for job in batch.results()] == [
        ("a", True, "one\n"),
        ("b", False, ""),
    ]
    client.batch("flow").retry()
    assert batch.wait()["failed"] == 1
    assert [job.info["attempts"] for job in batch.jobs()] == [1, 2]
    assert batch.purge() == 2
    client.remove_data("words")
    open_batch = client.submit(open=True)
    client.submit(["true"], append=open_batch)
    with pytest.raises(TimeoutError):
        open_batch.wait(0.1)
    open_batch.close()
    assert (open_batch.wait()["succeeded"], [each.id for each in client.batches()]) == (1, [2])


def test_tuples(client):
    client.write(["<n>1</n>", "<n>2</n>"])
    assert (client.count("<n/>"), client.read("<n>2</n>")) == (2, ["<n>2</n>"])
    assert (client.take("<n/>", max=5), client.take("<n/>", wait=0.05)) == (["<n>1</n>", "<n>2</n>"], [])


@pytest.mark.parametrize("wait", ["batch.wait()", "list(batch.results())", "client.take('<n/>', wait=500)"])
def test_ctrl_c_interrupts_a_wait(served, wait):
    text = f"import jobspace\nclient = jobspace.Client()\nbatch = client.submit(['true'])\n{wait}"
    script = served.start(text, preexec_fn=allow_interrupts)
    until("it waits", lambda: served.space("whoami")[0]["usage"]["waiters"])
    script.send_signal(signal.SIGINT)
    assert script.wait(60) == -signal.SIGINT


def test_progress_shows_in_a_terminal_and_functions_travel_from_a_notebook(client, world):
    gate = f"until test -e {world.folder}/go; do sleep 0.05; done"
    code = f"import jobspace; jobspace.Client().submit({gate!r}, shell=True, range='1-2').wait()"
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "80", "rows", "24"], stdin=theirs, check=True)
    script = subprocess.Popen([sys.executable, "-c", code], stderr=theirs)
    os.close(theirs)
    shown = b""
    # Once all is read, a closed terminal gives an error.
    with contextlib.suppress(OSError):
        while piece := os.read(ours, 9999):
            shown += piece
            if b"0/2" in shown:
                world.write("go", "")
    assert script.wait() == 0 and b"2/2" in shown
    # Now the jobs end at once, and so within the bar's delay.
    code = f"import jobspace._progress; jobspace._progress.DELAY_SECONDS = 0\n{code}"
    cells = [code, "def f(x): return 2 * x", "with jobspace.Executor() as pool: print(list(pool.map(f, [1, 2])))"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": world.folder}}).execute()
    assert "2/2" in str(notebook.cells[0].outputs)
    assert "[2, 4]" in str(notebook.cells[2].outputs)
