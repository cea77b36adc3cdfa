"""Notes the files and folders that a Snakefile's own code reads, since each job runs that code again."""

import os
import sys
from types import FrameType
from typing import Any

# Absolute paths.
opened: set[str] = set()
listed: set[str] = set()


def _is_in_snakefile(frame: FrameType) -> bool:
    """Snakemake runs a Snakefile in the globals of one of its own modules."""
    names = frame.f_globals
    return {"workflow", "rules", "checkpoints"} <= names.keys() and frame.f_code.co_filename != names.get("__file__")


def _is_called_by_snakefile() -> bool:
    frame: FrameType | None = sys._getframe(2)
    # An import lists every folder on the path. The modules that it finds travel as sources.
    if frame and frame.f_code.co_filename.startswith("<frozen importlib"):
        return False
    while frame and not _is_in_snakefile(frame):
        frame = frame.f_back
    return frame is not None


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.scandir", "os.listdir") or isinstance(arguments[0], int):
        return
    is_written = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if not is_written and _is_called_by_snakefile():
        (opened if event == "open" else listed).add(os.path.abspath(os.fsdecode(arguments[0] or ".")))


def observe() -> None:
    # A job's own Snakemake has no use for it.
    if "--mode" not in sys.argv:
        sys.addaudithook(_note)
