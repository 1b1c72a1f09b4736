"""The steps that install the wheel and try it where the source tree's `engine` cannot be imported."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from build_tools.automation.pytest_run import run_pytest, sharing_options
from build_tools.descriptions.project import Project
from build_tools.fetch.environments import Environment, locked_environment, overlay, run_uv
from build_tools.support.files import write_text
from build_tools.support.machine import gpu_architectures
from build_tools.support.process import run


def check_extras(project: Project, wheel: Path) -> int:
    """Install every extra from the lock, and check that they accept the pinned torch and load beside it."""
    pins = project.pins
    extras = locked_environment(project.locks, "extras")
    wanted = [f"{wheel}[{','.join(pins.project['optional-dependencies'])}]", f"torch=={pins['torch']}"]
    # The lock is installed without resolving. With nothing to fetch from, this succeeds only if it lacks nothing.
    run_uv(
        project.locks,
        *("pip", "install", "--dry-run", "--offline", "--no-cache", f"--python={extras.python}", *wanted),
        cure="The lock does not satisfy the wheel's extras. Regenerate it with `nox -s pins`.",
    )
    with installed(project, wheel, "extras") as environment:
        probe = [environment.python, project.root / "tests" / "support" / "extras_probe.py"]
        return int(subprocess.run(probe, cwd=environment.path.parent, env=environment.variables()).returncode != 0)


def run_tests(project: Project, wheel: Path, marker: str, arm_wheel: Path | None) -> int:
    """Run the tests marked slow, or those marked gpu or arm, with JUnit XML in reports/."""
    on_gpu = marker == "gpu"
    with installed(project, wheel, "test", torch_build="cuda" if on_gpu else None) as environment:
        # Tests import these two from the checkout, which must not itself be on the path.
        for package in ("benchmarks", "build_tools"):
            (environment.site_packages / package).symlink_to(project.root / package)
        if on_gpu:
            # Without a usable device, or without the extras, their tests would skip and the step would pass.
            run([environment.python, "-c", "import torch; torch.cuda.init()"], cure="The GPU tests need a CUDA device.")
            extras = str(locked_environment(project.locks, "extras").site_packages)
            write_text(environment.site_packages / "extras.pth", f"import site; site.addsitedir({extras!r})\n")
        junit = project.root / "reports" / f"{marker}_tests" / "junit.xml"
        chosen = ["-m", marker, f"--arm-wheel={arm_wheel}"] if arm_wheel else ["-m", f"{marker} and not arm"]
        arguments = [str(project.root / "tests"), "--slow", *chosen, f"--junitxml={junit}"]
        if marker == "slow" and not gpu_architectures():
            arguments += sharing_options()
        return int(run_pytest(environment.python, arguments, environment.path.parent, environment.variables()) != 0)


@contextlib.contextmanager
def installed(project: Project, wheel: Path, lock: str, torch_build: str | None = None) -> Iterator[Environment]:
    """A temporary environment with the wheel, over that of a lock."""
    base = locked_environment(project.locks, lock, torch_build=torch_build)
    with tempfile.TemporaryDirectory(prefix="pinion-") as folder:
        environment = overlay(base, Path(folder, "env"))
        environment.install("--no-deps", wheel)
        yield environment
