"""Describes the packages that are installed here, for `environment="auto"`."""

import atexit
import importlib.metadata
import json
import os
import re
import shutil
import sys
import tempfile

# A worker brings these with it, or has no use for them.
_LEFT_OUT = {"jobspace", "pip"}


def _requirement(name: str, package: importlib.metadata.Distribution) -> str | None:
    """None for a package that was installed from a folder or file here."""
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if not origin or (package.read_text("INSTALLER") or "").strip() == "conda":
        return f"{name}=={package.version}"
    if origin["url"].startswith("file:"):
        return None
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
        if name and name not in _LEFT_OUT and (not is_the_systems or any(each in sys.modules for each in modules)):
            lines.setdefault(name, _requirement(name, package))
    return "".join(f"{line}\n" for _, line in sorted(lines.items()) if line)


def requirements_file() -> str:
    folder, process = tempfile.mkdtemp(prefix="jobspace-"), os.getpid()
    atexit.register(lambda: os.getpid() == process and shutil.rmtree(folder, ignore_errors=True))
    with open(path := f"{folder}/requirements.txt", "w") as file:
        file.write(requirements())
    return path
