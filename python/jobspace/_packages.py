"""Describes the packages that are installed here, for `environment="auto"`."""

import atexit
import importlib.metadata
import json
import os
import re
import shutil
import sys
import tempfile

from ._worker import packages

# The packages as they were when they were last described. Workers compare theirs with these.
digests: dict[str, str] = {}

# A worker brings these with it, or has no use for them.
_LEFT_OUT = {"jobspace", "pip"}


def _requirement(name: str, package: importlib.metadata.Distribution) -> str | None:
    """None for an editable package, whose modules travel with the function."""
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if not origin or (package.read_text("INSTALLER") or "").strip() == "conda":
        return f"{name}=={package.version}"
    if origin["url"].startswith("file:"):
        if origin.get("dir_info", {}).get("editable"):
            return None
        # If it were left out, an index could supply a package of that name to one that depends on it.
        raise ValueError(
            f'environment="auto" cannot describe {name}, which was installed from a file or folder here; '
            "install it with `pip install -e` or from a git URL, or give a requirements file"
        )
    url = origin["url"]
    if checkout := origin.get("vcs_info"):
        url = f"{checkout['vcs']}+{url}@{checkout['commit_id']}"
    return f"{name} @ {url}" + (f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else "")


def requirements() -> str:
    lines: dict[str, str | None] = {}
    for package in importlib.metadata.distributions():
        name = re.sub(r"[-_.]+", "-", package.metadata["Name"] or "").lower()
        # Many packages of the operating system are in no index, so those count only once they are imported.
        is_the_systems = (package.read_text("INSTALLER") or "debian").strip() in ("debian", "rpm")
        modules = (package.read_text("top_level.txt") or name.replace("-", "_")).split()
        if (
            name
            and name not in _LEFT_OUT | lines.keys()
            and (not is_the_systems or any(each in sys.modules for each in modules))
        ):
            lines[name] = _requirement(name, package)
    return "".join(f"{line}\n" for _, line in sorted(lines.items()) if line)


def requirements_file() -> str:
    folder, process = tempfile.mkdtemp(prefix="jobspace-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == process else None)
    with open(path := f"{folder}/requirements.txt", "w") as file:
        file.write(requirements())
    digests.update(packages.digests())
    return path
