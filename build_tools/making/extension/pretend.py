"""The build environment's sitecustomize. Projects ask torch for a GPU before they build CUDA code, and it says yes."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace

VARIABLE = "PINION_PRETENDED_GPUS"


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
    gpus = [tuple(map(int, each.rstrip("af").split("."))) for each in os.environ[VARIABLE].split()]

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


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
