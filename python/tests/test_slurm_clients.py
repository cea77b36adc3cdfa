"""One short run of each Slurm client from PyPI, unpatched, through the Slurm front."""

import ctypes
import json
import os
import subprocess

import pytest


@pytest.fixture
def own_network():
    """The clients listen on every address, and Toil's workers log to the machine's outer one."""
    libc, new_network = ctypes.CDLL(None), 0x40000000
    with open("/proc/thread-self/ns/net") as outer:
        assert libc.unshare(new_network) == 0
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        yield
        assert libc.setns(outer.fileno(), new_network) == 0


@pytest.fixture
def front(own_network, served, monkeypatch):
    served.taker(cpus=4)
    served.space("slurm", "install", "front")
    monkeypatch.setenv("PATH", f"{served.folder}/front:{os.environ['PATH']}")
    return served


def outcomes(world):
    return [job["outcome"] for job in world.space("jobs")]


def test_submitit(front):
    printed = front.run("""
        import operator, submitit

        def rank():
            return submitit.JobEnvironment().global_rank

        executor = submitit.AutoExecutor(folder="logs")
        executor.update_parameters(timeout_min=5, mem_gb=1, slurm_array_parallelism=2, slurm_partition="lab")
        squares = executor.map_array(pow, [2, 3, 4], [2, 2, 2])
        failing = executor.submit(operator.truediv, 1, 0)
        executor.update_parameters(tasks_per_node=2)
        print(executor.cluster, [job.result() for job in squares], executor.submit(rank).results())
        print("ZeroDivisionError" in str(failing.exception()), squares[1].get_info(mode="force")["State"])
    """)
    assert printed == "slurm [4, 9, 16] [0, 1]\nTrue COMPLETED\n"


def test_dask_jobqueue(front):
    printed = front.run("""
        import os
        from dask_jobqueue import SLURMCluster
        from distributed import Client

        if __name__ == "__main__":
            scheduler = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
            options = {"cores": 1, "memory": "1GB", "log_directory": "logs", "interface": None}
            workers = ["--host 127.0.0.1", "--no-dashboard"]
            with SLURMCluster(**options, scheduler_options=scheduler, worker_extra_args=workers) as cluster:
                cluster.scale(1)
                with Client(cluster) as client:
                    print(client.submit(os.getenv, "SLURM_JOB_NAME").result())
    """)
    assert printed == "dask-worker\n"
    subprocess.run(["space", "wait", "1"], capture_output=True)
    assert outcomes(front) in (["CANCELLED"], ["SUCCEEDED"])


def test_parsl(front):
    printed = front.run("""
        import parsl
        from parsl.executors import HighThroughputExecutor
        from parsl.launchers import SrunLauncher
        from parsl.providers import SlurmProvider

        @parsl.python_app
        def step():
            import os
            return os.environ["SLURM_STEP_ID"]

        if __name__ == "__main__":
            provider = SlurmProvider(partition="lab", launcher=SrunLauncher(), init_blocks=1)
            executor = HighThroughputExecutor(provider=provider, address="127.0.0.1", max_workers_per_node=1)
            with parsl.load(parsl.Config(executors=[executor], strategy="none")):
                print(step().result(), provider.status(list(provider.resources))[0].state.name)
    """)
    assert printed == "0 RUNNING\n"
    assert outcomes(front) == ["CANCELLED"]


def test_the_slurm_plugin_of_snakemake(front, monkeypatch):
    front.write(
        "Snakefile",
        """
        rule:
            output: "out.txt"
            threads: 2
            resources: runtime=5, mem_mb=1000, slurm_account="chemistry"
            shell: "echo {threads} $SLURM_CPUS_PER_TASK $SLURM_STEP_ID >{output}"
        """,
    )
    monkeypatch.setenv("SBATCH_ACCOUNT", "chemistry")
    hasty = ["--slurm-init-seconds-before-status-checks=1", "--seconds-between-status-checks=1"]
    subprocess.run(["snakemake", "--executor=slurm", "--jobs=2", *hasty], check=True)
    assert front.read("out.txt") == "2 2 0\n"
    assert outcomes(front) == ["SUCCEEDED"]


def test_toil(front):
    tool = {"cwlVersion": "v1.2", "class": "CommandLineTool", "inputs": [], "outputs": {"said": "stdout"}}
    front.write("tool.cwl", json.dumps(tool | {"baseCommand": ["echo", "hello"], "stdout": "said.txt"}))
    options = ["--batchSystem=slurm", "--jobStore=store", "--defaultMemory=1G", "--disableCaching", "--clean=always"]
    subprocess.run(["toil-cwl-runner", *options, "--statePollingWait=1", "tool.cwl"], check=True)
    assert front.read("said.txt") == "hello\n"
    assert set(outcomes(front)) == {"SUCCEEDED"}
