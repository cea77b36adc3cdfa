"""The native executor for Snakemake."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import urllib.request

import boto3
import pytest
import snakemake.common.tests as upstream
from conftest import allow_interrupts, until

# A taker with a wrapper never claims to see a submitter's folder. Its `python3` must have Snakemake.
APART = f"wrapper = ['env', 'PATH={os.path.dirname(sys.executable)}:{os.environ['PATH']}']"


@pytest.fixture
def taker(served):
    served.taker(cpus=4)


@pytest.mark.usefixtures("taker")
class TestInTheSharedFolder(upstream.TestWorkflowsLocalStorageBase):
    __test__ = True

    def get_executor(self):
        return "jobspace"

    def get_executor_settings(self):
        return None


class TestWithFilesThatTravel(TestInTheSharedFolder):
    def get_assume_shared_fs(self):
        return False


class TestWithS3(upstream.TestWorkflowsMinioPlayStorageBase):
    __test__ = True
    # Snakemake's own value is replaced by the address of the test's server.
    endpoint_url = None

    @pytest.fixture
    def alone(self, tmp_path_factory):
        """Two SeaweedFS servers on one machine find each other, even at different addresses."""
        with open(tmp_path_factory.getbasetemp().parent / "weed.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @pytest.fixture(autouse=True)
    def bucket_server(self, alone, served, taker):
        host = self.endpoint_url = f"http://127.83.{served.port // 256}.{served.port % 256}:8333"
        keys = {"accessKey": self.access_key, "secretKey": self.secret_key}
        users = {"identities": [{"name": "all", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}]}
        address = host.removeprefix("http://").removesuffix(":8333")
        options = f"-ip={address} -ip.bind={address} -master.peers=none -master.telemetry=false -volume.max=30 -s3"
        options += f" -master.volumeSizeLimitMB=64 -s3.config={served.write('weed/users.json', json.dumps(users))}"
        weed = served.spawn("weed", "server", f"-dir={served.folder}/weed", *options.split(), log="weed.log")

        def is_ready():
            try:
                return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{host}/status")
            except OSError:
                return False

        until("the S3 server listens", is_ready)
        # Two jobs that find no bucket both create it, and the second one fails.
        login = {"aws_access_key_id": self.access_key, "aws_secret_access_key": self.secret_key}
        boto3.client("s3", endpoint_url=host, **login).create_bucket(Bucket=self.bucket)
        yield
        weed.kill()
        weed.wait()

    def get_executor(self):
        return "jobspace"

    def get_executor_settings(self):
        return None

    def get_assume_shared_fs(self):
        return False


def snakemake(*options):
    command = ["snakemake", "--executor=jobspace", "--jobs=4", *options]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=200)


def test_resources_and_variables_reach_the_job_but_no_credential(served, monkeypatch):
    served.taker(site="gpus = ['a', 'b']\ntags = ['fast']")
    served.write(
        "Snakefile",
        """
        rule:
            output: "out"
            threads: 2
            resources: mem_mb=1000, runtime=3, gpu=1, jobspace="--tag fast"
            shell: "echo {threads} $SPACE_CPUS $SPACE_MEMORY $CUDA_VISIBLE_DEVICES $OWN ${{SPACE_ACCESS:-none}} >out"
        """,
    )
    monkeypatch.setenv("OWN", "mine")
    monkeypatch.setenv("SPACE_ACCESS", f"{served.folder}/share/jobspace/access.toml")
    assert (ran := snakemake()).returncode == 0, ran.stderr
    assert served.read("out") == f"2 2 {1256 << 20} a mine none\n"
    assert served.space("status")[0]["succeeded"] == 1


def test_without_the_folder_a_snakefile_finds_what_it_reads_and_lists(served):
    served.taker(site=APART)
    for name in "a", "b [1]":
        served.write(f"data/{name}.txt", f"{name}\n")
    served.write("title.tsv", "samples")
    served.write("private.txt", "stays here")
    served.write(
        "Snakefile",
        """
        TITLE = open("title.tsv").read()
        (SAMPLES,) = glob_wildcards("data/{sample}.txt")

        rule merge:
            input: expand("upper/{sample}", sample=sorted(SAMPLES))
            output: directory("merged")
            log: "merge.log"
            shell: "mkdir merged; (echo {TITLE}; cat {input:q}) >merged/all; ls >index; cat data/a.txt 2>{log} || true"

        rule upper:
            input: "data/{sample}.txt"
            output: temp("upper/{sample}")
            shell: "tr a-z A-Z <{input:q} >{output:q}"
        """,
    )
    assert (ran := snakemake()).returncode == 0, ran.stderr
    assert served.read("merged/all") == "samples\nA\nB [1]\n"
    assert "private.txt" not in served.read("index") and "title.tsv" in served.read("index")
    assert "No such file" in served.read("merge.log")
    assert not (served.folder / "upper/a").exists()
    assert "Nothing to be done" in snakemake().stderr


def test_without_the_folder_a_job_with_other_inputs_fails(served):
    served.taker(site=APART)
    served.write("extra", "")
    served.write("marker", "")
    served.write(
        "Snakefile",
        """
        rule:
            input: ["extra"] if os.path.exists("marker") else []
            output: "out"
            shell: "echo {input} >out"
        """,
    )
    ran = snakemake()
    assert ran.returncode == 1 and "other inputs, such as extra" in ran.stderr
    assert not (served.folder / "out").exists()


def test_without_the_folder_a_job_keeps_to_its_copy_whatever_directory_is_given(served):
    served.taker(site=APART)
    served.write("Snakefile", 'rule:\n    output: "out"\n    shell: "pwd >out"')
    assert (ran := snakemake(f"--directory={served.folder}")).returncode == 0, ran.stderr
    assert served.read("out").endswith("/job/work\n")
    assert "Snakefile is not below the working directory" in snakemake("--directory=below").stderr


def test_without_the_folder_no_file_loses_what_it_held(served, monkeypatch):
    served.taker(site=APART)
    for name in "db", "audit":
        served.write(name, "old\n")
    served.write(
        "Snakefile",
        """
        rule update:
            output: update("db")
            params: mode=os.environ.get("MODE", "default")
            shell: "echo {params.mode} >>{output}"

        rule append:
            output: "appended"
            shell: "touch {output}; echo new >>audit"

        rule fail:
            output: "failed"
            log: "logs/fail"
            shell: "echo why >{log}; echo 'it went' wrong >&2; exit 3"
        """,
    )
    monkeypatch.setenv("MODE", "strict")
    ran = snakemake("--keep-going", "--forceall", "update", "append", "fail")
    assert ran.returncode == 1 and "it has written audit" in ran.stderr and "it went wrong" in ran.stderr
    assert [served.read(name) for name in ("db", "audit", "logs/fail")] == ["old\nstrict\n", "old\n", "why\n"]


def test_an_interrupted_run_cancels_its_jobs(served, taker):
    served.write("Snakefile", 'rule:\n    output: "out"\n    shell: "echo begun >note; sleep 600"')
    command = ["snakemake", "--executor=jobspace", "--jobs=1"]
    run = served.spawn(*command, preexec_fn=allow_interrupts)
    served.lines("note", 1)
    run.send_signal(signal.SIGINT)
    run.wait()
    assert served.space("jobs")[0]["outcome"] == "CANCELLED"


def test_a_site_without_snakemake_says_so(served):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", served.folder / "bare"], check=True)
    served.taker(site=f"wrapper = ['env', 'PATH={served.folder}/bare/bin:/usr/bin:/bin']")
    served.write("Snakefile", 'rule:\n    output: "out"\n    shell: "touch out"')
    done = subprocess.run(["snakemake", "--executor=jobspace", "--jobs=1"], capture_output=True, text=True)
    assert done.returncode == 1 and "has no Snakemake" in done.stderr
