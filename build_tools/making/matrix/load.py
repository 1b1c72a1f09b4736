"""Run by a wheel's own Python: loads each library in the arguments, as its package would. It imports nothing of ours.

The file that is named first then lists those that need a GPU driver, where the machine has none.
"""

import ctypes
import importlib
import os
import re
import resource
import signal
import sys
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path

_NEEDS_A_DRIVER = re.compile(
    r"libcuda\.so|libnvidia-|NVIDIA driver|No CUDA GPUs|CUDA driver|no CUDA-capable|active drivers"
)
_LOADED, _FAILED, _NO_DRIVER = 0, 1, 77

_Step = Callable[[str], object]


def main(notes: str, *members: str) -> int:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    statuses = {"torch": _attempt("torch", importlib.import_module)}
    for member in members if statuses["torch"] != _FAILED else ():
        status = _apart(member, _import_package, _import_library)
        statuses[member] = _LOADED if status < 0 and _is_an_alternative(member) else status
    for name, status in statuses.items():
        if status not in (_LOADED, _FAILED, _NO_DRIVER):
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            print(f"error: {name} ends the process that loads it: {how}", file=sys.stderr)
    unloaded = [name for name, status in statuses.items() if status == _NO_DRIVER]
    Path(notes).write_text("\n".join(unloaded), encoding="utf-8")
    return int(not {_LOADED, _NO_DRIVER}.issuperset(statuses.values()))


def _is_an_alternative(member: str) -> bool:
    """Its package chose another, such as its CUDA form, and torch aborts if both register the same operators."""
    is_sound = _apart(member, _import_package) == _apart(member, _open) == _LOADED
    return is_sound and _apart(member, _import_package, _open) < 0


def _apart(member: str, *steps: _Step) -> int:
    """In a process of its own. A negative status is the signal that ended it."""
    if not (child := os.fork()):
        os._exit(_attempt(member, *steps))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _attempt(member: str, *steps: _Step) -> int:
    try:
        for step in steps:
            step(member)
    except (Exception, SystemExit) as error:
        if not _has_driver() and _NEEDS_A_DRIVER.search(traceback.format_exc()):
            return _NO_DRIVER
        traceback.print_exc()
        print(f"error: {member} does not load: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
        return _FAILED
    return _LOADED


def _import_package(member: str) -> None:
    """Which may load other libraries first."""
    if packages := _module_of(member)[:-1]:
        importlib.import_module(packages[0])


def _import_library(member: str) -> None:
    if (parts := _module_of(member)) and f"PyInit_{parts[-1]}\0".encode() in _path_of(member).read_bytes():
        importlib.import_module(".".join(parts))
    else:
        _open(member)


def _open(member: str) -> None:
    ctypes.CDLL(str(_path_of(member)), os.RTLD_NOW)


def _module_of(member: str) -> list[str]:
    parts = member.partition(".")[0].split("/")
    return parts if all(map(str.isidentifier, parts)) else []


def _path_of(member: str) -> Path:
    return Path(sysconfig.get_path("platlib"), member)


def _has_driver() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
