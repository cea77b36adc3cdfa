"""Moves a job's files to a taker that does not see the workflow's folder, and back."""

import json
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError

from . import _reads, _start

# The one input of a job. It holds `start.py`, `plan.json`, and the copy of the workflow's folder as `work`.
INPUT = "job"


def is_inside(path: str) -> bool:
    return not os.path.isabs(path) and Path(os.path.normpath(path)).parts[:1] != ("..",)


def _relative(paths: Iterable[str]) -> set[str]:
    """Those in the workflow's folder, without Snakemake's own files and the installed packages."""
    own = (".snakemake", ".git", os.path.relpath(sys.prefix))
    inside = (path for path in map(os.path.relpath, list(paths)) if is_inside(path))
    return {path for path in inside if not any(Path(path).is_relative_to(folder) for folder in own if folder != ".")}


def _local(files: Iterable[Any]) -> list[str]:
    return [file for file in files if not file.is_storage and not file.flags.get("sourcecache_entry")]


def _members(job: Any) -> list[Any]:
    return list(job.jobs) if job.is_group() else [job]


def _products(job: Any) -> list[str]:
    return _local(file for each in _members(job) for file in each.products())


def sources(workflow: Any) -> set[str]:
    """The Snakefiles, scripts and settings, and what Git tracks, as Snakemake's other executors send them."""
    modules = (getattr(module, "__file__", None) for module in list(sys.modules.values()))
    found = _relative([*workflow.dag.get_sources(), *filter(None, modules)])
    return {path for path in found if os.path.isfile(path) and os.path.getsize(path) <= 10_000_000}


def prepare(job: Any, sources: set[str], folder: Path) -> None:
    """Makes `folder/INPUT` of links."""
    products = _products(job)
    inputs = _local(file for each in _members(job) for file in each.input)
    for path in (path for path in [*inputs, *products] if not is_inside(path)):
        raise WorkflowError(
            f"{path} of rule {job.name} is not a relative path below the workflow's folder, so it cannot travel with "
            "the job; link it into that folder, or start a taker that sees the folder"
        )
    made = set(map(os.path.normpath, products))
    read = {path for path in _relative(_reads.opened) if os.path.isfile(path) and "__pycache__" not in path}
    paths = {*map(os.path.normpath, inputs), *sources, *read} - made
    work = folder / INPUT / "work"
    work.mkdir(parents=True)
    for path in paths:
        if not any(str(parent) in paths or str(parent) in made for parent in Path(path).parents):
            (work / path).parent.mkdir(parents=True, exist_ok=True)
            (work / path).symlink_to(os.path.abspath(path))
    listed = [path for path in _relative(_reads.listed) if os.path.isdir(path)]
    entries = [entry for path in listed for entry in os.scandir(path) if entry.name != ".snakemake"]
    plan = {
        "folders": [*listed, *(entry.path for entry in entries if entry.is_dir())],
        "listed": [entry.path for entry in entries if not entry.is_dir() and os.path.normpath(entry.path) not in made],
        "inputs": _start.inputs_of(job),
    }
    (folder / INPUT / "plan.json").write_text(json.dumps(plan))
    shutil.copy(_start.__file__, folder / INPUT / "start.py")


def deliver(job: Any, fetched: Path, has_succeeded: bool) -> None:
    """Moves all that the job has written into the workflow's folder, or only its logs."""
    work = fetched / INPUT / "work"
    logs = {os.path.normpath(file) for each in _members(job) for file in _local(each.log)}
    for path in _products(job) if has_succeeded else []:
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        elif os.path.lexists(path):
            os.remove(path)
    written = sorted(work.rglob("*"), key=lambda file: file.stat().st_mtime_ns)
    for file, path in ((file, str(file.relative_to(work))) for file in written):
        if file.is_dir() and has_succeeded:
            os.makedirs(path, exist_ok=True)
        elif has_succeeded or path in logs:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            shutil.move(file, path)
            # The taker's clock may be behind, and Snakemake would then take the file for older than its inputs.
            os.utime(path)
