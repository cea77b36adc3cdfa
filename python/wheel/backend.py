"""Builds the wheel with maturin, after putting the three programs where maturin finds a wheel's scripts."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin
from maturin import get_requires_for_build_wheel, prepare_metadata_for_build_wheel

__all__ = ["build_wheel", "get_requires_for_build_wheel", "prepare_metadata_for_build_wheel"]

DATA = Path("jobspace._native.data")


def _build_programs(settings: Any) -> list[str]:
    """Builds them with the Cargo profile that maturin is given, and returns their paths."""
    given = maturin.get_maturin_pep517_args(settings)
    profile = given[given.index("--profile") + 1] if "--profile" in given else "release"
    command = ["cargo", "build", "--locked", "--package=jobspace", "--bins", f"--profile={profile}"]
    built = subprocess.run([*command, "--message-format=json-render-diagnostics"], stdout=subprocess.PIPE, check=True)
    return [path for line in built.stdout.splitlines() if (path := json.loads(line).get("executable"))]


def build_wheel(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:
    programs = _build_programs(config_settings)
    (DATA / "scripts").mkdir(parents=True, exist_ok=True)
    try:
        for program in programs:
            shutil.copy(program, DATA / "scripts")
        return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))
    finally:
        shutil.rmtree(DATA)
