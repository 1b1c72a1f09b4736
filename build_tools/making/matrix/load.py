"""Run by a wheel's own Python: loads each library in the arguments, as its package would. It imports nothing of ours.

The file that is named first then lists those that need a GPU driver, where the machine has none.
"""

import ctypes
import importlib
import os
import re
import sys
import sysconfig
import traceback
from pathlib import Path

_NEEDS_A_DRIVER = re.compile(
    r"libcuda\.so|libnvidia-|NVIDIA driver|No CUDA GPUs|CUDA driver|no CUDA-capable|active drivers"
)


def _load(member: str) -> None:
    path = Path(sysconfig.get_path("platlib"), member)
    *packages, stem = member.partition(".")[0].split("/")
    is_importable = all(map(str.isidentifier, [*packages, stem]))
    if is_importable and packages:  # which may load other libraries first
        importlib.import_module(packages[0])
    if is_importable and f"PyInit_{stem}\0".encode() in path.read_bytes():
        importlib.import_module(".".join([*packages, stem]))
    else:
        ctypes.CDLL(str(path), os.RTLD_NOW)


def main(notes: str, *members: str) -> int:
    unloaded = []
    for member in ("", *members):
        try:
            _load(member) if member else importlib.import_module("torch")
        except Exception as error:
            if not _has_driver() and _NEEDS_A_DRIVER.search(traceback.format_exc()):
                unloaded.append(member or "torch")
            else:
                traceback.print_exc()
                print(f"error: {member or 'torch'} does not load: {type(error).__name__}: {error}", file=sys.stderr)
                return 1
    Path(notes).write_text("\n".join(unloaded), encoding="utf-8")
    return 0


def _has_driver() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
