"""The wheel, installed where the source tree's `engine` cannot be imported."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from build_tools.descriptions.locks import Locks
from build_tools.fetch.environments import Environment, locked_environment, overlay
from build_tools.support.scratch import scratch_folder


@contextmanager
def installed(locks: Locks, wheel: Path, lock: str, torch_build: str | None = None) -> Iterator[Environment]:
    """A temporary environment with the wheel, over that of a lock. The folder above it is there to work in."""
    base = locked_environment(locks, lock, torch_build=torch_build)
    with scratch_folder() as folder:
        environment = overlay(base, folder / "env")
        environment.install("--no-deps", "--compile-bytecode", wheel)
        yield environment
