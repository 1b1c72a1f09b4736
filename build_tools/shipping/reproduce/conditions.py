"""Everything about a build's surroundings that must not reach its output, set to something unusual."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from build_tools.support.errors import UsageError
from build_tools.support.machine import find_python, requested_jobs

_UID = 4321
_PYTHON_MINORS = range(10, 14)
_STRAY_FLAGS = {
    "CC": "false",
    "CXX": "false",
    "CFLAGS": "-O0 -g -march=native",
    "CXXFLAGS": "-O0 -g -march=native",
    "CPPFLAGS": "-D_GLIBCXX_DEBUG",
    "LDFLAGS": "-Wl,-rpath,/stray",
    "LD_RUN_PATH": "/stray",
    "NVCC_APPEND_FLAGS": "-lineinfo",
}


@dataclass
class Conditions:
    """How to start a build. `changed` and `unchanged` say what differs from this process, for the report."""

    variables: dict[str, str]
    launcher: list[str] = field(default_factory=list)
    umask: int = 0o077
    changed: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)


def changed_conditions(home: Path) -> Conditions:
    """Change all that this machine allows. `home` becomes HOME and TMPDIR."""
    # Not fewer jobs, which would only be slower; one more is enough to finish them in another order.
    jobs = (requested_jobs() or len(os.sched_getaffinity(0))) + 1
    variables = {
        **_STRAY_FLAGS,
        "HOME": str(home),
        "TMPDIR": str(home),
        "USER": "another",
        "LOGNAME": "another",
        "TZ": "NPT-5:45",
        "LC_ALL": "C.UTF-8" if os.environ.get("LC_ALL") in {"C", "POSIX"} else "C",
        "PYTHONHASHSEED": "4321",
        "MAX_JOBS": str(jobs),
    }
    conditions = Conditions(variables)
    conditions.changed += ["HOME", "umask", "time zone", "locale", "job count", "stray compiler flags"]

    # A user namespace changes who the build thinks it is, and leaves it able to read what we can.
    namespaces = ["unshare", f"--map-user={_UID}", f"--map-group={_UID}", "--net"]
    if _succeeds([*namespaces, "true"]):
        conditions.launcher += namespaces
        conditions.changed += ["user", "network (none)"]
    else:
        conditions.unchanged.append("user id (`unshare` cannot make a user namespace here)")
    if _succeeds(["faketime", "-f", "+400d", "true"]):
        conditions.launcher += ["faketime", "-f", "+400d"]
        conditions.variables |= {"NO_FAKE_STAT": "1", "FAKE_UTIME": "0"}  # The shared downloads keep their true dates.
        conditions.changed.append("clock (400 days on)")
    else:
        conditions.unchanged.append("date (install faketime; the time of day still differs)")
    return conditions


def another_python(conditions: Conditions) -> Path:
    """The interpreter whose version is furthest from ours, or else ours. `conditions` notes which."""
    ours = sys.version_info.minor
    for minor in sorted((minor for minor in _PYTHON_MINORS if minor != ours), key=lambda minor: -abs(minor - ours)):
        with suppress(UsageError):
            python = find_python(f"3.{minor}")
            conditions.changed.append(f"Python ({python.name})")
            return python
    conditions.unchanged.append("Python (no other version is on PATH or in pyenv)")
    return Path(sys.executable)


def _succeeds(command: Sequence[str]) -> bool:
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True, check=False).returncode == 0
