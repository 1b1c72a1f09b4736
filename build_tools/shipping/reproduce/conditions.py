"""Everything about a build's surroundings that must not reach its output, set to something unusual."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from build_tools.native.jobs import MEMORY_PER_LIBRARY_JOB
from build_tools.support.errors import UsageError
from build_tools.support.machine import find_python, job_count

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


class Conditions:
    """How to start a build, with all changed that this machine allows. `home` becomes HOME and TMPDIR."""

    umask = 0o077

    def __init__(self, home: Path) -> None:
        # Not fewer jobs, which would only be slower; one more is enough to finish them in another order.
        jobs = job_count(MEMORY_PER_LIBRARY_JOB) + 1
        self.variables = {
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
        self.launcher: list[str] = []
        # What differs from this process and what does not, for the report.
        self.changed = ["HOME", "umask", "time zone", "locale", "job count", "stray compiler flags"]
        self.unchanged: list[str] = []

        # A user namespace changes who the build thinks it is, and leaves it able to read what we can.
        namespaces = ["unshare", f"--map-user={_UID}", f"--map-group={_UID}", "--net"]
        if _succeeds([*namespaces, "true"]):
            self.launcher += namespaces
            self.changed += ["user", "network (none)"]
        else:
            self.unchanged.append("user id (`unshare` cannot make a user namespace here)")
        if _succeeds(["faketime", "-f", "+400d", "true"]):
            self.launcher += ["faketime", "-f", "+400d"]
            self.variables |= {"NO_FAKE_STAT": "1", "FAKE_UTIME": "0"}  # The shared downloads keep their true dates.
            self.changed.append("clock (400 days on)")
        else:
            self.unchanged.append("date (install faketime; the time of day still differs)")

    def another_python(self) -> Path:
        """The interpreter whose version is furthest from ours, or else ours."""
        ours = sys.version_info.minor
        for minor in sorted((minor for minor in _PYTHON_MINORS if minor != ours), key=lambda minor: -abs(minor - ours)):
            with suppress(UsageError):
                python = find_python(f"3.{minor}")
                self.changed.append(f"Python ({python.name})")
                return python
        self.unchanged.append("Python (no other version is on PATH or in pyenv)")
        return Path(sys.executable)


def _succeeds(command: Sequence[str]) -> bool:
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True, check=False).returncode == 0
