"""Turns a Snakemake job's threads and resources into options of `space submit`."""

import shlex
from typing import Any

# A job's Snakemake process needs this beside what the rule asks for.
OWN_MEGABYTES = 256


def _number(job: Any, *names: str) -> float | None:
    """A resource that Snakemake cannot work out yet is the text <TBD>."""
    values = (job.resources.get(name) for name in names)
    return next((value for value in values if isinstance(value, int | float) and value > 0), None)


def options(job: Any) -> list[str]:
    words = [f"--cpus={max(1, job.threads)}"]
    if megabytes := _number(job, "mem_mb", "mem_mib"):
        words.append(f"--memory={int(megabytes) + OWN_MEGABYTES}M")
    if minutes := _number(job, "runtime"):
        words.append(f"--time={60 * minutes}s")
    if gpus := _number(job, "gpu", "gpus", "nvidia_gpu"):
        words.append(f"--gpus={gpus}")
    return words


def merged(*lists: list[str] | str | None) -> list[str]:
    """Of options that take one value, the last list's wins."""
    words: list[str] = []
    for later in (shlex.split(each) if isinstance(each, str) else each or [] for each in lists):
        names = {word.partition("=")[0] for word in later} & {"--cpus", "--memory", "--time", "--gpus"}
        words = [word for word in words if "=" not in word or word.partition("=")[0] not in names] + later
    return words
