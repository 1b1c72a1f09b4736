"""Asking an interpreter about itself and its machine. It imports none of its packages, torch included."""

import json
import os
import re
import shutil
from pathlib import Path

import packaging

from build_tools.descriptions.host import Host
from build_tools.descriptions.target import Architecture
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.machine import gpu_architectures
from build_tools.support.process import run

# The environment may have no `packaging`, or an old one, so it is lent ours.
_ASK = """
import sys
sys.path = [entry for entry in sys.path if entry]
import ctypes, importlib.util, json, sysconfig
spec = importlib.util.spec_from_file_location("packaging", sys.argv[1])
for name in [name for name in sys.modules if name.startswith("packaging.")]:
    del sys.modules[name]
sys.modules["packaging"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["packaging"])
from packaging import markers, tags

driver = ctypes.c_int()
try:
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
except OSError:
    pass
facts = list(map(str, tags.sys_tags())), markers.default_environment(), sysconfig.get_path("platlib"), sys.path
print(json.dumps([sys.executable, *facts, driver.value]))
"""


def describe_host(python: str) -> Host:
    try:
        answer = run([python, "-B", "-", packaging.__file__], stdin=_ASK)
        executable, tags, markers, site_packages, import_path, driver = json.loads(answer.splitlines()[-1])
    except (ToolError, ValueError, IndexError) as error:
        raise UsageError(f"{python} does not answer as a Python 3.10 or later: {error}\nName one that is.") from None
    return Host(
        python=Path(executable),  # `python` may be a script that starts it, as pyenv's are.
        tags=tags,
        markers=markers,
        site_packages=Path(site_packages),
        import_path=import_path,
        library_path=[Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry],
        system_libraries=_system_libraries(),
        driver_cuda=driver // 1000 or None,
        gpus=list(map(Architecture.parse, gpu_architectures())),
    )


def _system_libraries() -> dict[str, list[Path]]:
    libraries: dict[str, list[Path]] = {}
    if ldconfig := shutil.which("ldconfig", path=f"/sbin:/usr/sbin:{os.environ.get('PATH', '')}"):
        for name, path in re.findall(r"(?m)^\s+(\S+) .*=> (.+)$", run([ldconfig, "-p"], success=(0, 1))):
            libraries.setdefault(name, []).append(Path(path))
    return libraries
