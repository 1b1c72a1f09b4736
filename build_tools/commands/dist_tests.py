"""Check on the installed wheel that 2 ranks match 1 rank and transformers.

TEST_DIST_MODEL names the models: hub ids or folders, separated by commas. Unset, it means the small ones in
tests/distributed/models.toml. Each model runs alone, in a fresh process tree or container.
"""

import argparse
import contextlib
import importlib.metadata
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from build_tools.automation.dist_tests.host import Host
from build_tools.automation.dist_tests.models import MODEL_LIST, Model, listed_models, select_models
from build_tools.commands._checkout import ROOT, checkout
from build_tools.commands._options import WHEEL_HELP, add_reports_option, add_timeout_option, chosen_wheel, wheel_file
from build_tools.support.errors import UsageError
from build_tools.support.isolation import DEFAULT_TIMEOUT, Result, Suite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--wheel", type=wheel_file, metavar="FILE", help=WHEEL_HELP)
    source.add_argument("--current-env", action="store_true", help="test the wheel that this Python has installed")
    source.add_argument("--image", metavar="TAG", help="test the wheel in this test image, in one container a model")
    parser.add_argument("--require-weights", action="store_true", help="fail where a stand-in would be used")
    parser.add_argument("--require-gpu", action="store_true", help="fail where the CPU would be used")
    add_timeout_option(parser, "each model, its download included", DEFAULT_TIMEOUT)
    add_reports_option(parser, "dist_tests")
    parser.add_argument("--verbose", action="store_true", help="show each model's log as it is written")


def run(args: argparse.Namespace) -> int:
    models = select_models(os.environ.get("TEST_DIST_MODEL"), listed_models(ROOT / MODEL_LIST))
    with Suite("dist_tests", args.reports, echo=args.verbose) as suite, _tester(args) as test:
        for model in models:
            test(suite, model)
    return suite.exit_status


@contextlib.contextmanager
def _tester(args: argparse.Namespace) -> Iterator[Callable[[Suite, Model], Result]]:
    settings = (args.timeout, args.require_weights, args.require_gpu)
    # Each branch imports its own libraries, so that --current-env needs neither the container's nor the build's.
    if args.current_env:
        _require_installed("pinion-engine", "pytest")
        yield Host(ROOT, Path(sys.executable), os.environ, *settings).test
    elif args.image is not None:
        from build_tools.automation.dist_tests.container import Container
        from build_tools.support.containers.runtime import connect

        with connect() as runtime:
            yield Container(ROOT, runtime, args.image, *settings).test
    else:
        from build_tools.automation.installed import installed

        with installed(checkout(), chosen_wheel(args.wheel), "test") as environment:
            yield Host(ROOT, environment.python, environment.variables(), *settings).test


def _require_installed(*names: str) -> None:
    for name in names:
        try:
            importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            cure = "Install the wheel and pytest there, or leave the option out."
            raise UsageError(f"--current-env: {sys.executable} does not have {name}. {cure}") from None
