"""Starts Snakemake for one job, in a copy of the files that it needs. This file travels with the job."""

import importlib.util
import json
import os
import re
import runpy
import shutil
import sys
from typing import Any

# The files that the Snakefile only lists are links to this, so that reading one fails.
ABSENT = "/not/an/input/of/this/job"


def name_of(job: Any) -> str:
    return f"{job.rule.name} {sorted(job.wildcards_dict.items())}"


def portable_params(job: Any) -> list[tuple[int, Any]]:
    """The plain ones with their positions, without those that are not known yet or name a path of this machine."""

    def is_portable(value: Any) -> bool:
        if type(value) is str:
            return "<TBD>" not in value and not re.search(r"(^|[\s=:,'\"])/", value)
        return all(map(is_portable, value)) if type(value) is list else type(value) in (int, float, bool, type(None))

    return [(position, value) for position, value in enumerate(job.params) if is_portable(value)]


def set_params(job: Any, given: list[tuple[int, Any]]) -> None:
    """They may depend on files and variables that only the submitter has."""
    names = {start: name for name, (start, end) in job.params._get_names() if end is None}
    for position, value in given:
        job.params[position] = value
        if position in names:
            job.params._set_name(names[position], position)


def inputs_of(job: Any) -> dict[str, list[str]]:
    """By rule and wildcards. A source's path in the cache differs from machine to machine."""
    members = job.jobs if job.is_group() else [job]
    return {
        name_of(each): [
            os.path.normpath(file) for file in each.input if not file.is_storage and not os.path.isabs(file)
        ]
        for each in members
    }


def keep_to_plan(expected: dict[str, list[str]], params: dict[str, list[tuple[int, Any]]]) -> None:
    """A Snakefile that looks at files which are not here would quietly give a job other inputs."""
    from snakemake.executors.local import Executor
    from snakemake_interface_common.exceptions import WorkflowError

    run_jobs = Executor.run_jobs

    def checked(executor: Any, jobs: list[Any]) -> None:
        for name, files in (item for job in jobs for item in inputs_of(job).items()):
            if differing := set(files) ^ set(expected.get(name, files)):
                raise WorkflowError(
                    f"without the shared folder, the Snakefile gives this job other inputs, such as {min(differing)}; "
                    "list the files in a table or with glob_wildcards, or start a taker that sees the folder"
                )
        for each in (each for job in jobs for each in (job.jobs if job.is_group() else [job])):
            set_params(each, params.get(name_of(each), []))
        run_jobs(executor, jobs)

    Executor.run_jobs = checked


def main() -> None:
    if not importlib.util.find_spec("snakemake"):
        sys.exit(f"{sys.executable} at this site has no Snakemake; install it there, or name an image that has it")
    here = os.path.dirname(os.path.abspath(__file__))
    with open(f"{here}/plan.json") as file:
        plan = json.load(file)
    os.makedirs(f"{here}/work", exist_ok=True)
    os.chdir(f"{here}/work")
    for folder in plan["folders"]:
        os.makedirs(folder, exist_ok=True)
    absent = [path for path in plan["listed"] if not os.path.lexists(path)]
    for path in absent:
        os.symlink(ABSENT, path)
    # The arguments start with `-m snakemake`.
    sys.argv[:3] = ["snakemake"]
    # This replaces the user's own `--directory` or `workdir:`, which names the folder that was copied.
    sys.argv += ["--directory", os.getcwd()]
    sys.path[0] = os.getcwd()
    keep_to_plan(plan["inputs"], plan["params"])
    try:
        runpy.run_module("snakemake", run_name="__main__", alter_sys=True)
    finally:
        os.chdir(f"{here}/work")
        shutil.rmtree(".snakemake", ignore_errors=True)
        for path in absent:
            if os.path.islink(path) and os.readlink(path) == ABSENT:
                os.remove(path)


if __name__ == "__main__":
    main()
