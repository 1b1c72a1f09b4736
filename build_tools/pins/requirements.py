"""Resolving the requirement locks with uv."""

import logging
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from build_tools.environments import run_uv
from build_tools.errors import ToolError, UsageError
from build_tools.pins.declared import Pins
from build_tools.pins.derived import requirements_of
from build_tools.pins.locks import LOCK_GROUPS, LockedInputs, parse_lock

log = logging.getLogger(__name__)

_HEADER = "# Generated from pyproject.toml by `nox -s pins`. Do not edit.\n"
# What torch's CUDA build needs and its CPU build does not.
_CUDA_ONLY = re.compile(r"nvidia-.*|cuda-.*|triton")


def resolve_locks(pins: Pins, inputs: LockedInputs, previous: Mapping[str, str]) -> dict[str, str]:
    """The text of each lock, by name. What the `previous` texts hold is kept wherever the pins allow it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "pyproject.toml").write_text(f'[tool.uv]\nenvironments = ["{" and ".join(_scope(pins))}"]\n')
        # `==` would also admit torch's local builds (+cpu), which only some indexes have.
        (folder / "torch.txt").write_text(f"torch==={pins['torch']}\n")
        wanted = {lock: requirements_of(lock, pins) for lock in LOCK_GROUPS}

        # Everything is resolved together, and each lock starts from that, so a package has one version in all.
        (folder / "all.txt").write_text("".join(previous.get(lock, "") for lock in ("test-cuda", "extras-cuda")))
        everything = _compile(folder, "all.txt", sorted(set().union(*wanted.values())), pins, ["-c", "torch.txt"])
        names = {locked.requirement.name for locked in parse_lock(everything)}
        cuda_only = {name for name in names if _CUDA_ONLY.fullmatch(name)} - pins.versions.keys()
        (folder / "cuda-only.txt").write_text("\n".join(cuda_only))

        texts = {}
        for lock, requirements in wanted.items():
            log.info("Resolving locks/%s.txt", lock)
            (folder / "lock.txt").write_text(everything)
            options = ["-c", "torch.txt"]
            if cpu := lock.endswith("-cpu"):
                options += ["--excludes", "cuda-only.txt", "--no-emit-package", "torch"]
            texts[lock] = _HEADER + _compile(folder, "lock.txt", requirements, pins, options)
            texts[lock] += _cpu_torch(inputs) if cpu else ""
    return texts


def _compile(folder: Path, output: str, requirements: Sequence[str], pins: Pins, options: Sequence[str]) -> str:
    (folder / "wanted.txt").write_text("\n".join(requirements))
    oldest_python = pins.project["requires-python"].removeprefix(">=")
    try:
        run_uv(
            *("pip", "compile", "wanted.txt", "--output-file", output, "--universal", "--generate-hashes"),
            *("--python-version", oldest_python, "--only-binary", ":all:", "--no-header", "--no-annotate", *options),
            cwd=folder,
            main_index_first=True,
        )
    except ToolError as error:
        _, unsolvable, why = str(error).partition("No solution found")
        if not unsolvable:
            raise
        subject = f"conflict with the pinned torch {pins['torch']}" if "torch" in why else "cannot all be met"
        reason = " ".join(why.partition("\n")[2].partition("hint:")[0].replace("cause:", "").split())
        raise UsageError(f"the pins {subject}: {reason}\nChoose versions that agree. Nothing was changed.") from None
    return _without(_scope(pins), (folder / output).read_text())


def _scope(pins: Pins) -> list[str]:
    """The markers of the machines that the locks are resolved for, as uv writes them."""
    return [f"python_full_version < '{pins.settings['locks-stop-at-python']}'", "sys_platform == 'linux'"]


def _without(markers: Sequence[str], lock: str) -> str:
    """Drop markers that every line has. Left in, they would make another machine install nothing, and succeed."""
    for marker in markers:
        lock = lock.replace(f"{marker} and ", "").replace(f" and {marker}", "").replace(f" ; {marker} \\", " \\")
    return lock


def _cpu_torch(inputs: LockedInputs) -> str:
    hashes = [f"    --hash=sha256:{sha256}" for sha256 in sorted(inputs.torch_cpu_wheels.values())]
    return " \\\n".join([f"torch=={inputs.torch_version}+cpu", *hashes]) + "\n"
