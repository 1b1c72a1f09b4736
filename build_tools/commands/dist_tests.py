"""Check on the installed wheel that 2 ranks match 1 rank and transformers.

TEST_DIST_MODEL names the models: hub ids or folders, separated by commas. Unset, it means the small ones in
tests/distributed/models.toml. Each model runs alone, in a fresh process tree or container.
"""

import argparse
import contextlib
import importlib.metadata
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from build_tools.dist_tests.host import Host, report_stand_in
from build_tools.dist_tests.models import Model, listed_models, select_models
from build_tools.errors import UsageError
from build_tools.isolation import Result, Suite
from build_tools.isolation.options import add_reports_option, add_timeout_option
from build_tools.wheel_choice import WHEEL_HELP, chosen_wheel, wheel_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--wheel", type=wheel_file, metavar="FILE", help=WHEEL_HELP)
    source.add_argument("--current-env", action="store_true", help="test the wheel that this Python has installed")
    source.add_argument("--image", metavar="TAG", help="test the wheel in this test image, in one container a model")
    parser.add_argument("--require-weights", action="store_true", help="fail where a stand-in would be used")
    parser.add_argument("--require-gpu", action="store_true", help="fail where the CPU would be used")
    add_timeout_option(parser, "each model, its download included")
    add_reports_option(parser, "dist_tests")
    parser.add_argument("--verbose", action="store_true", help="show each model's log as it is written")


def run(args: argparse.Namespace) -> int:
    models = select_models(os.environ.get("TEST_DIST_MODEL"), listed_models())
    with Suite("dist_tests", args.reports, echo=args.verbose) as suite, _tester(args) as test:
        for model in models:
            report_stand_in(test(suite, model))
    return suite.exit_status


@contextlib.contextmanager
def _tester(args: argparse.Namespace) -> Iterator[Callable[[Suite, Model], Result]]:
    settings = (args.timeout, args.require_weights, args.require_gpu)
    # Each branch imports its own libraries, so that --current-env needs neither the container's nor the build's.
    if args.current_env:
        _require_installed("pinion-engine", "pytest")
        yield Host(Path(sys.executable), os.environ, *settings).test
    elif args.image is not None:
        from build_tools.containers.engine import connect
        from build_tools.dist_tests.container import Container

        with connect() as engine:
            yield Container(engine, args.image, *settings).test
    else:
        from build_tools.environments import locked_environment, overlay

        wheel = chosen_wheel(args.wheel)
        with tempfile.TemporaryDirectory(prefix="pinion-") as folder:
            environment = overlay(locked_environment("test"), Path(folder, "env"))
            environment.install("--no-deps", wheel)
            yield Host(environment.python, environment.variables(), *settings).test


def _require_installed(*names: str) -> None:
    for name in names:
        try:
            importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            cure = "Install the wheel and pytest there, or leave the option out."
            raise UsageError(f"--current-env: {sys.executable} does not have {name}. {cure}") from None
