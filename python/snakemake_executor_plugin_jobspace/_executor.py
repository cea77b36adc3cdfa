"""Submits Snakemake's jobs as one open batch, and reports each end as soon as the server tells of it."""

import json
import os
import shlex
import shutil
import sys
import tempfile
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.real import RealExecutor
from snakemake_interface_executor_plugins.settings import ExecMode, SharedFSUsage

import jobspace
from jobspace._batch import STALL_SECONDS, Job, Json, Stall, pages

from . import _resources, _staging


class Executor(RealExecutor):
    workflow: Any

    def __post_init__(self) -> None:
        self._options = getattr(self.executor_settings, "options", None)
        if self.workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("the jobspace executor does not support --immediate-submit; leave it out")
        try:
            self._client = jobspace.Client()
            self._connection = self._client._connection
            self._choose_placement()
            self._batch = self._connection.template(["--name=snakemake"], os.getcwd()).open()
        except jobspace.Error as error:
            raise WorkflowError(f"jobspace: {error}") from None
        os.makedirs(".snakemake", exist_ok=True)
        self._folder = Path(tempfile.mkdtemp(prefix="tmp.", dir=".snakemake")).absolute()
        # By the jobs' names. A job may end before its submission has returned.
        self._submitted: dict[str, SubmittedJobInfo] = {}
        self._sent: dict[Path, _staging.Stamps] = {}
        self._delivering = threading.Lock()
        self._lock, self._is_over = threading.Lock(), False
        self._endings = ThreadPoolExecutor(4)
        threading.Thread(target=self._follow, daemon=True).start()

    def _choose_placement(self) -> None:
        """Jobs run in the workflow's folder if a taker sees it and this Python, and otherwise in a copy."""
        template = self._connection.template(_resources.merged(self._options), os.getcwd())
        has_software = not {"image", "environment"}.isdisjoint(json.loads(template.job()))
        seen = None if has_software else json.loads(template.in_environment(sys.prefix, sys.executable))
        self._python = sys.executable if seen else "python3"
        self._shared: Json = seen["shared_folders"] if seen else {}
        storage = self.workflow.storage_settings
        self._is_staged = True
        if SharedFSUsage.INPUT_OUTPUT in storage.shared_fs_usage and (seen or has_software):
            folder = json.loads(template.in_environment(os.getcwd(), sys.executable))
            self._shared |= folder["shared_folders"] if folder else {}
            self._is_staged = not folder
        if self._is_staged:
            storage.shared_fs_usage = frozenset()
            self._sources = _staging.sources(self.workflow)
            self.snakefile = os.path.relpath(self.workflow.main_snakefile)
            if not _staging.is_inside(self.snakefile):
                raise WorkflowError(
                    "the Snakefile is not below the working directory, so it cannot travel with the jobs; "
                    "link its folder into that directory, or start a taker that sees both"
                )
            self.logger.info("Jobspace: each job's files travel with it.")
        elif has_software:
            storage.shared_fs_usage = set(storage.shared_fs_usage) - {
                SharedFSUsage.SOFTWARE_DEPLOYMENT,
                SharedFSUsage.SOURCE_CACHE,
            }
        self._variables = dict(self._connection.inherited_variables()) if seen and not self._is_staged else {}
        self._activate = [sys.prefix] if seen and self._is_staged else []

    @property
    def cores(self) -> int | str:
        cores = self.workflow.resource_settings.cores
        return "all" if cores in (None, sys.maxsize) else int(cores)

    def get_exec_mode(self) -> ExecMode:
        return ExecMode.REMOTE

    def get_python_executable(self) -> str:
        return shlex.join([self._python, *[f"{_staging.INPUT}/start.py"] * self._is_staged])

    def _describe(self, job: Any, folder: Path) -> Json:
        words = _resources.merged(_resources.options(job), self._options, job.resources.get("jobspace"))
        command = self.format_job_exec(job)
        spec: Json = json.loads(self._connection.template(words, os.getcwd()).job())
        if self._is_staged:
            self._sent[folder] = _staging.prepare(job, self._sources, folder)
            staged = json.loads(self._connection.template([f"--input={_staging.INPUT}"], folder).job())
            shutil.rmtree(folder / _staging.INPUT)
            spec["inputs"] = [*spec.get("inputs", []), *staged["inputs"]]
        else:
            # On a network file system, an input that another node has just written can show up late.
            (folder / "inputs").write_text("".join(f"{path}\n" for path in job.get_wait_for_files()))
            command += f" --wait-for-files-file {shlex.quote(str(folder / 'inputs'))}"
            spec["cwd"] = os.getcwd()
        spec["env"] = self._variables | dict(self.envvars()) | spec.get("env", {})
        settings = {"executable": "/bin/sh", "arguments": ["-c", command], "shared_folders": self._shared}
        return spec | settings | {"activate": self._activate}

    def run_job(self, job: Any) -> None:
        name, info = f"{job.name[:100]}-{uuid.uuid4().hex[:12]}", SubmittedJobInfo(job)
        folder = self._folder / name[-12:]
        folder.mkdir()
        try:
            spec = self._describe(job, folder) | {"name": name}
            with self._lock:
                info.external_jobid = f"{self._batch.number}.{self._batch.append(name, json.dumps([spec]))}"
                self._submitted[name] = info
                self.report_job_submission(info)
        except jobspace.Error as error:
            raise WorkflowError(f"jobspace cannot submit a job of rule {job.name}: {error}") from None

    def _follow(self) -> None:
        stall = Stall()
        try:
            for page in pages(self._batch.results(False, 0), STALL_SECONDS):
                if not page and self._submitted:
                    stall.explain(self._batch)
                for job in (Job(self._connection, info) for info in page):
                    with self._lock:
                        if self._is_over:
                            return
                        if info := self._submitted.pop(job.info["name"], None):
                            self._endings.submit(self._end, info, job)
            raise WorkflowError(f"batch {self._batch.number} was closed at the server")
        except Exception as error:
            if not self._is_over:
                self.workflow.scheduler.executor_error_callback(error)

    def _end(self, info: SubmittedJobInfo, job: Job) -> None:
        folder = self._folder / job.info["name"][-12:]
        try:
            sent = self._sent.pop(folder, {})
            if self._is_staged and job.succeeded:
                self._client._run("fetch", job.id, f"--into={folder}")
                with self._delivering:
                    _staging.deliver(info.job, folder / str(job.index), sent)
            elif self._is_staged:
                for log in (log for log in _staging.logs(info.job) if f"{_staging.INPUT}/work/{log}" in job.files):
                    Path(log).parent.mkdir(parents=True, exist_ok=True)
                    Path(log).write_bytes(job.read(f"{_staging.INPUT}/work/{log}"))
            said = "" if job.succeeded else "".join(job.stderr.splitlines(keepends=True)[-40:])
            failure = None if job.succeeded else f"Jobspace job {job.id}: {job.reason}\n{said}"
        except Exception as error:
            failure = f"the results of Jobspace job {job.id} cannot be saved: {error}"
        shutil.rmtree(folder, ignore_errors=True)
        if failure:
            self.report_job_error(info, msg=failure)
        else:
            self.report_job_success(info)

    def _stop(self) -> bool:
        """Returns whether this call is the first."""
        with self._lock:
            was_over, self._is_over = self._is_over, True
        self._endings.shutdown()
        shutil.rmtree(self._folder, ignore_errors=True)
        return not was_over

    def shutdown(self) -> None:
        if self._submitted:
            self.cancel()
        elif self._stop():
            self._batch.close()

    def cancel(self) -> None:
        if self._stop():
            self._batch.change("cancel", None)
