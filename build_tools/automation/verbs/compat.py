"""Run the one wheel on the oldest and the newest supported Python and torch.

Each pair gets a fresh environment from pip, then `engine doctor` and the distributed tests of the models in
TEST_DIST_MODEL. --python or --torch runs a single pair instead.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from build_tools.arguments.checkout import checkout, chosen_wheel, reports_option, wheel_option
from build_tools.arguments.parser import option
from build_tools.arguments.values import matching, reader
from build_tools.automation.dist_tests.host import REQUIRE_WEIGHTS, Demands, HostPython
from build_tools.automation.dist_tests.models import Model, chosen_models
from build_tools.automation.newest import newest_requirement, pip_install
from build_tools.descriptions.pins import Pins
from build_tools.fetch.environments import create_environment
from build_tools.fetch.index import list_releases
from build_tools.support.errors import UsageError
from build_tools.support.isolation import DEFAULT_TIMEOUT, Job, Result, Status, Suite
from build_tools.support.machine import find_python

# The wheel sets no upper limit; this is the newest that the project vouches for.
NEWEST_PYTHON = "3.13"

_INSTALL_SECONDS = 3600

_python = matching(r"3\.[0-9]{1,2}", f"a Python version such as {NEWEST_PYTHON}")
_torch = reader(
    lambda text: text if text in ("oldest", "newest") else str(Version(text)), "a version, oldest or newest"
)


def run(
    wheel: Path | None = wheel_option(),
    python: str | None = option("X.Y", f"default with --torch: {NEWEST_PYTHON}", _python),
    torch: str | None = option("VERSION", "or oldest, or newest; default with --python: the pinned one", _torch),
    require_weights: bool = REQUIRE_WEIGHTS,
    reports: Path = reports_option("compat"),
) -> int:
    models, pairs = chosen_models(), choose_pairs(checkout().pins, python, torch)
    for pair in pairs:  # Now, not after a build and the first pair's gigabytes.
        _require_possible(pair, checkout().pins)
    with Suite("compat", reports) as suite:
        wheel = chosen_wheel(wheel)
        for pair in pairs:
            _run_pair(suite, pair, wheel, models, Demands(require_weights, False, DEFAULT_TIMEOUT))
    return suite.exit_status


@dataclass(frozen=True)
class Pair:
    """`torch` is a version, or "newest". With `may_lag`, the newest that pip can install will do."""

    python: str
    torch: str
    may_lag: bool = False

    def __str__(self) -> str:
        return f"Python {self.python}, torch {self.torch}"


def choose_pairs(pins: Pins, python: str | None, torch: str | None) -> list[Pair]:
    """The ends of both ranges, or the one pair asked for, whose other half is the newest Python or the pinned torch."""
    if python or torch:
        version = pins.torch_minimum if torch == "oldest" else torch or pins["torch"]
        return [Pair(python or NEWEST_PYTHON, version)]
    return [Pair(pins.pythons[0], pins.torch_minimum), Pair(NEWEST_PYTHON, "newest", may_lag=True)]


def _require_possible(pair: Pair, pins: Pins) -> None:
    """Refuse a pair that the wheel does not accept, or that cannot be had here."""
    if Version(pair.python) < Version(pins.pythons[0]):
        raise UsageError(f"the wheel needs Python {pins.pythons[0]} or later. Give --python such a version.")
    find_python(pair.python)
    if pair.torch == "newest":
        return
    if Version(pair.torch) < Version(pins.torch_minimum):
        raise UsageError(f"the wheel needs torch {pins.torch_minimum} or later. Give --torch such a version.")
    releases = list_releases("torch")
    if not any(Version(pair.torch) in (release, Version(release.public)) for release in releases):
        newest = ", ".join(map(str, releases[-5:])) or "none; check `pip config list`"
        raise UsageError(f"the configured indexes have no torch {pair.torch}. Newest: {newest}.")


def _run_pair(suite: Suite, pair: Pair, wheel: Path, models: Sequence[Model], demands: Demands) -> None:
    """Install the wheel as a user would, with unpinned dependencies, then run `engine doctor` and the models."""
    with tempfile.TemporaryDirectory(prefix="pinion-") as folder:
        environment = create_environment(checkout().locks, Path(folder, "env"), python=find_python(pair.python))
        variables = environment.variables()
        torch, notes = f"torch=={pair.torch}", tuple[str, ...]()
        if pair.torch == "newest":
            torch, notes = newest_requirement("torch", environment.python)
            if notes and not pair.may_lag:
                suite.record(Result(f"{pair}: install", Status.FAILED, notes=notes))
                return
        # Byte-compiling every module of torch and transformers takes longer than the tests.
        command = pip_install(environment.python, "--no-compile", wheel, torch, "pytest")
        install = Job(f"{pair}: install", command, _INSTALL_SECONDS, env=variables | {"TMPDIR": folder}, notes=notes)
        if suite.run(install).status.is_failure:
            suite.skip(f"{pair}: tests", "the install failed")
            return
        host = HostPython(environment.python, variables, demands)
        host.run(suite, f"{pair}: doctor", [environment.python.with_name("engine"), "doctor"])
        for model in models:
            host.test(suite, model, prefix=f"{pair}: ")
