"""The build environment's sitecustomize.

Projects ask torch for a GPU before they build CUDA code, and it says yes. The variables that a project reads are noted,
since one of them may be the switch that it lacks.
"""

import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType, SimpleNamespace

GPUS_VARIABLE, SOURCE_VARIABLE = "PINION_PRETENDED_GPUS", "PINION_SOURCE"
READS = ".reads"  # after the source folder's name


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or not (spec := PathFinder.find_spec(name, path)) or not spec.loader:
            return None
        execute = spec.loader.exec_module

        def execute_and_pretend(module: ModuleType) -> None:
            execute(module)
            _pretend(module.cuda)

        spec.loader.exec_module = execute_and_pretend  # type: ignore[method-assign]
        return spec


def _pretend(cuda: ModuleType) -> None:
    gpus = [tuple(map(int, each.rstrip("af").split("."))) for each in os.environ[GPUS_VARIABLE].split()]

    def capability(device: object = None) -> tuple[int, ...]:
        return gpus[device if isinstance(device, int) else 0]

    def properties(device: object = None) -> SimpleNamespace:
        return SimpleNamespace(name="NVIDIA GPU", major=capability(device)[0], minor=capability(device)[1])

    vars(cuda).update(
        is_available=lambda: True,
        device_count=lambda: len(gpus),
        current_device=lambda: 0,
        get_device_capability=capability,
        get_device_properties=properties,
    )


def _note_reads(source: str) -> None:
    read, seen = type(os.environ).__getitem__, set()

    def read_and_note(environment: "os._Environ[str]", name: str) -> str:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
            frame = frame.f_back
        places = []  # The read itself, then the calls that led to it.
        while frame and (file := os.path.abspath(frame.f_globals.get("__file__") or "/")).startswith(source):  # noqa: PTH100
            places.append((file, frame.f_lineno))
            frame = frame.f_back
        if places and isinstance(name, str) and (line := json.dumps([name, places])) not in seen:
            seen.add(line)
            with open(source + READS, "a") as reads:  # noqa: PTH123
                reads.write(f"{line}\n")
        return read(environment, name)

    type(os.environ).__getitem__ = read_and_note  # type: ignore[method-assign]


if __name__ == "sitecustomize":
    if GPUS_VARIABLE in os.environ:
        sys.meta_path.insert(0, _Finder())
    if SOURCE_VARIABLE in os.environ:
        _note_reads(os.environ[SOURCE_VARIABLE])
