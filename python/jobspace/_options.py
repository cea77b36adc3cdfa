"""Turns keyword arguments into the long options of `space submit`."""

import datetime
import os
from collections.abc import Iterable, Mapping
from typing import Any

# These take a list of values through standard input. Repeating them would multiply the values.
_LISTS = ("each_line", "each_file")
_ONE_SOURCE = ("table", "split_lines", "split_fasta", "split_fastq", "commands")


def text(name: str, value: Any) -> str:
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, datetime.datetime):
        return value.astimezone().isoformat()
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if value is None or (isinstance(value, Iterable) and not isinstance(value, str)):
        raise TypeError(f"{name} takes text, a number or a path, and not {type(value).__name__}")
    return str(value)


def _is_many(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _joined(name: str, values: Any) -> str:
    texts = [text(name, value) for value in values] if _is_many(values) else [text(name, values)]
    if not texts:
        raise ValueError(f"{name} has no values, so there is no job to submit")
    if _is_many(values) and any("," in each for each in texts):
        raise ValueError(f"a value of {name} has a comma, which would split it; use each_line or table")
    return ",".join(texts)


def _values(name: str, value: Any) -> list[str]:
    if name == "range" and isinstance(value, range) and value and value.step > 0:
        return [f"{value[0]}-{value[-1]}:{value.step}"]
    if name == "range":
        return [_joined(name, value)]
    if isinstance(value, Mapping):
        write = _joined if name == "param" else text
        return [f"{key}={write(f'{name} {key}', item)}" for key, item in value.items()]
    if name in _ONE_SOURCE or not _is_many(value):
        return [text(name, value)]
    return [text(name, item) for item in value]


def words(options: Mapping[str, Any]) -> tuple[list[str], bytes | None]:
    """Returns the arguments, and what they read from standard input."""
    given: list[str] = []
    stdin = None
    for name, value in options.items():
        option = "--" + name.replace("_", "-")
        if value is True:
            given.append(option)
        elif name in _LISTS and _is_many(value):
            if any(options.get(other) is not None for other in _LISTS if other != name):
                raise ValueError(f"a list for {name} cannot go with another each_line or each_file; use param")
            texts = [text(name, item) for item in value]
            if any(not each or "\0" in each for each in texts):
                raise ValueError(f"a value of {name} is empty or has a NUL character")
            stdin = b"".join(os.fsencode(each) + b"\0" for each in texts)
            given += [f"{option}=-", "--null"]
        elif value is not None and value is not False:
            given += [f"{option}={each}" for each in _values(name, value)]
    return given, stdin
