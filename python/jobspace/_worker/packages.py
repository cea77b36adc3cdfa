"""Tells whether an installed package has the caller's code. Its version does not, since a wheel may be patched."""

import hashlib
import importlib.metadata
import sys

# Set for the calls whose environment was built to match the caller's.
VARIABLE = "JOBSPACE_SAME_PACKAGES"


def digests() -> dict[str, str]:
    """By name, version and the wheel's tags, since the wheels for other platforms may differ."""
    found: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        if (package.read_text("INSTALLER") or "").strip() in ("pip", "uv") and not package.read_text("direct_url.json"):
            tags = sorted(line[5:] for line in (package.read_text("WHEEL") or "").splitlines() if line[:5] == "Tag: ")
            rows = (line.rsplit(",", 2)[:2] for line in (package.read_text("RECORD") or "").splitlines())
            code = sorted(row for row in rows if row[0].endswith(".py") and not row[0].startswith(".."))
            name = f"{package.metadata['Name']} {package.version} ({' '.join(tags)})"
            found.setdefault(name, hashlib.sha256(repr(code).encode()).hexdigest()[:16])
    return found


def check(expected: dict[str, str]) -> None:
    for name, digest in digests().items():
        if expected.get(name, digest) != digest:
            sys.exit(
                f'environment="auto" got other code for {name} than the caller has; '
                "give a requirements file that names the wheel"
            )
