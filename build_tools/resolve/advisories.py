"""Known vulnerabilities of the locked Python packages, as pip-audit finds them in OSV."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from build_tools.descriptions.derived import require_no_drift
from build_tools.descriptions.locks import INPUTS
from build_tools.descriptions.pins import Pins
from build_tools.resolve.versions import generated_locks, locked_versions, unpacked_files
from build_tools.support.errors import ToolError

_CURE = "Check the network, or name a mirror of OSV's query API in PIP_AUDIT_OSV_URL."


@dataclass(frozen=True)
class Advisory:
    package: str
    version: str
    names: Sequence[str]  # its id, then its aliases
    fixed_in: Sequence[str]
    locks: Sequence[str]


def locked_releases(pins: Pins) -> dict[tuple[str, str], list[str]]:
    """The locks that hold each release, whichever Python or processor it is for."""
    require_no_drift(pins)
    releases: dict[tuple[str, str], list[str]] = {}
    for layer in pins.layers:
        for lock, text in generated_locks(layer.root).items():
            for name, versions in locked_versions([text]).items():
                for version in versions:
                    releases.setdefault((name, version), []).append(lock if layer is pins else f"tool:{lock}")
    for name, version in {(canonicalize_name(file.name), file.version) for _, file in unpacked_files(pins, "wheels")}:
        releases.setdefault((name, version), []).append(Path(INPUTS).stem)
    return releases


def advisories(releases: dict[tuple[str, str], list[str]]) -> Iterator[Advisory]:
    by_name = [list(versions) for _, versions in groupby(sorted(releases), key=lambda release: release[0])]
    for batch in zip_longest(*by_name):  # pip-audit takes one version of a package at a time.
        asked = dict(filter(None, batch))
        answers = {each["name"]: each for each in _pip_audit(asked)}
        for name, version in asked.items():
            if "vulns" not in (answer := answers.get(name, {})):
                raise ToolError(f"pip-audit did not check {name} {version}: {answer.get('skip_reason')}. {_CURE}")
            for found in answer["vulns"]:
                names = [found["id"], *sorted(found["aliases"])]
                yield Advisory(name, version, names, found["fix_versions"], releases[name, version])


def _pip_audit(versions: dict[str, str]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        wanted, answer = Path(folder, "wanted.txt"), Path(folder, "answer.json")
        wanted.write_text("".join(f"{name}=={version}\n" for name, version in versions.items()))
        command = [sys.executable, "-m", "pip_audit", "--vulnerability-service=osv", "--no-deps", "--disable-pip"]
        command += ["--format=json", "--aliases=on", "--progress-spinner=off", f"--cache-dir={folder}/cache"]
        done = subprocess.run([*command, "-r", wanted, "-o", answer], capture_output=True, text=True, errors="replace")
        if not answer.is_file():
            last = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
            raise ToolError(f"pip-audit gave no answer, so nothing is known: {last}\n{_CURE}")
        return list(json.loads(answer.read_bytes())["dependencies"])
