"""The steps that install the wheel and try it where the source tree's `engine` cannot be imported."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from build_tools.environments import Environment, locked_environment, overlay, run_uv
from build_tools.files import ROOT, write_text
from build_tools.pins.declared import read_pins
from build_tools.process import run


def check_extras(wheel: Path) -> int:
    """Install every extra from the lock, and check that they accept the pinned torch and load beside it."""
    pins = read_pins()
    extras = locked_environment("extras")
    wanted = [f"{wheel}[{','.join(pins.project['optional-dependencies'])}]", f"torch=={pins['torch']}"]
    # The lock is installed without resolving. With nothing to fetch from, this succeeds only if it lacks nothing.
    run_uv(
        *("pip", "install", "--dry-run", "--offline", "--no-cache", f"--python={extras.python}", *wanted),
        cure="The lock does not satisfy the wheel's extras. Regenerate it with `nox -s pins`.",
    )
    with _installed(wheel, extras) as environment:
        return _python(environment, ROOT / "tests" / "support" / "extras_probe.py")


def run_tests(wheel: Path, marker: str) -> int:
    """Run the tests marked slow, or those marked gpu, with JUnit XML in reports/."""
    on_gpu = marker == "gpu"
    with _installed(wheel, locked_environment("test", torch_build="cuda" if on_gpu else None)) as environment:
        # Tests import these two from the checkout, which must not itself be on the path.
        for package in ("benchmarks", "build_tools"):
            (environment.site_packages / package).symlink_to(ROOT / package)
        if on_gpu:
            # Without a usable device, or without the extras, their tests would skip and the step would pass.
            run([environment.python, "-c", "import torch; torch.cuda.init()"], cure="The GPU tests need a CUDA device.")
            extras = str(locked_environment("extras").site_packages)
            write_text(environment.site_packages / "extras.pth", f"import site; site.addsitedir({extras!r})\n")
        junit = ROOT / "reports" / f"{marker}_tests" / "junit.xml"
        return _python(environment, "-m", "pytest", ROOT / "tests", "--slow", "-m", marker, f"--junitxml={junit}")


@contextlib.contextmanager
def _installed(wheel: Path, base: Environment) -> Iterator[Environment]:
    with tempfile.TemporaryDirectory(prefix="pinion-") as folder:
        environment = overlay(base, Path(folder, "env"))
        environment.install("--no-deps", wheel)
        yield environment


def _python(environment: Environment, *arguments: str | Path) -> int:
    done = subprocess.run([environment.python, *arguments], cwd=environment.path.parent, env=environment.variables())
    return int(done.returncode != 0)
