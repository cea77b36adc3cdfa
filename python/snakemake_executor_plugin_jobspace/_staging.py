"""Moves a job's files to a taker that does not see the workflow's folder, and back."""

import filecmp
import json
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from snakemake.io import is_flagged
from snakemake_interface_common.exceptions import WorkflowError

from . import _reads, _start

# The one input of a job. It holds `start.py`, `plan.json`, and the copy of the workflow's folder as `work`.
INPUT = "job"

# The size and the time of last change of each file that a job was sent.
Stamps = dict[str, tuple[int, int] | None]


def _stamp(path: str) -> tuple[int, int] | None:
    return (os.path.getsize(path), os.stat(path).st_mtime_ns) if os.path.exists(path) else None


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


def _updated(job: Any) -> set[str]:
    """The existing outputs that the job changes, and so needs."""
    return {os.path.normpath(file) for file in _products(job) if is_flagged(file, "update") and os.path.exists(file)}


def sources(workflow: Any) -> set[str]:
    """The Snakefiles, scripts and settings, and what Git tracks, as Snakemake's other executors send them."""
    modules = (getattr(module, "__file__", None) for module in list(sys.modules.values()))
    found = _relative([*workflow.dag.get_sources(), *filter(None, modules)])
    return {path for path in found if os.path.isfile(path) and os.path.getsize(path) <= 10_000_000}


def prepare(job: Any, sources: set[str], folder: Path) -> Stamps:
    """Makes `folder/INPUT` of links."""
    products = _products(job)
    inputs = _local(file for each in _members(job) for file in each.input)
    for path in (path for path in [*inputs, *products] if not is_inside(path)):
        raise WorkflowError(
            f"{path} of rule {job.name} is not a relative path below the workflow's folder, so it cannot travel with "
            "the job; link it into that folder, or start a taker that sees the folder"
        )
    for path in filter(os.path.isdir, _updated(job)):
        raise WorkflowError(f"rule {job.name} updates the folder {path}, which needs a taker that sees that folder")
    made = set(map(os.path.normpath, products)) - _updated(job)
    read = {path for path in _relative(_reads.opened) if os.path.isfile(path) and "__pycache__" not in path}
    paths = {*map(os.path.normpath, inputs), *sources, *read, *_updated(job)} - made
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
        "params": {_start.name_of(each): _start.portable_params(each) for each in _members(job)},
    }
    (folder / INPUT / "plan.json").write_text(json.dumps(plan))
    shutil.copy(_start.__file__, folder / INPUT / "start.py")
    below = (os.path.join(parent, name) for path in paths for parent, _, names in os.walk(path) for name in names)
    return {path: _stamp(path) for path in [*paths, *below]}


def logs(job: Any) -> set[str]:
    return {os.path.normpath(file) for each in _members(job) for file in _local(each.log)}


def _check_replaces_nothing(job: Any, written: dict[str, Path], sent: Stamps) -> None:
    """A job that appends to a file which it was not sent, or which has changed since, would wipe out the rest."""
    made = set(map(os.path.normpath, _products(job)))
    for path, file in written.items():
        is_product = not made.isdisjoint(map(str, [path, *Path(path).parents]))
        if is_product or file.is_dir() or not os.path.lexists(path) or sent.get(path) == _stamp(path):
            continue
        if not filecmp.cmp(file, path, shallow=False):
            raise WorkflowError(
                f"it has written {path} without knowing what that file holds here, so the file is left as it is; "
                "declare it as an output, as update(...) or as a log, or start a taker that sees the folder"
            )


def deliver(job: Any, fetched: Path, sent: Stamps) -> None:
    """Moves all that the job has written into the workflow's folder."""
    work = fetched / INPUT / "work"
    files = sorted(work.rglob("*"), key=lambda file: file.stat().st_mtime_ns)
    written = {str(file.relative_to(work)): file for file in files if "__pycache__" not in file.parts}
    _check_replaces_nothing(job, written, sent)
    for path in {*map(os.path.normpath, _products(job))} - _updated(job):
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        elif os.path.lexists(path):
            os.remove(path)
    for path, file in written.items():
        os.makedirs(path if file.is_dir() else os.path.dirname(path) or ".", exist_ok=True)
        if not file.is_dir():
            shutil.move(file, path)
            # The taker's clock may be behind, and Snakemake would then take the file for older than its inputs.
            os.utime(path)
