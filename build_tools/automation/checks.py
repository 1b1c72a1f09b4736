"""Linting and testing the checkout itself."""

import itertools
import logging
import subprocess
from collections.abc import Sequence

from build_tools.automation.pytest_run import run_pytest, sharing_options
from build_tools.descriptions.project import Project
from build_tools.descriptions.target import format_architectures
from build_tools.fetch.environments import locked_environment, overlay
from build_tools.making.wheel.build import start_build
from build_tools.making.wheel.editable import install_editable
from build_tools.making.wheel.generated import generate_in_place
from build_tools.making.wheel.options import BuildOptions
from build_tools.support import machine
from build_tools.support.errors import ToolError, UsageError

log = logging.getLogger(__name__)

_PYTEST_USAGE_ERROR, _PYTEST_NO_TESTS = 4, 5


def lint(project: Project, fix: bool) -> None:
    checks = [
        ["python", "-m", "build_tools", "pins", "--check"],
        ["ruff", "check", *(["--fix"] if fix else [])],
        ["ruff", "format", *([] if fix else ["--check"])],
        ["mypy"],
        ["lint-imports"],
    ]
    # mypy reads the types of torch and the rest, so the linters live in the test environment.
    variables = locked_environment(project.locks, "test").variables()
    failed = []
    for command in checks:
        log.info("$ %s", " ".join(command))
        if subprocess.run(command, cwd=project.root, env=variables).returncode:
            failed.append(" ".join(command))
    if failed:
        raise ToolError(f"these checks failed: {'; '.join(failed)}. Their findings are above.")


def run_tests(project: Project, paths_first: Sequence[str], pytest_options: Sequence[str]) -> int:
    """`paths_first` is what the user wrote for pytest: test files, and then any options."""
    # After an option, a word may be its value.
    for path in itertools.takewhile(lambda word: not word.startswith("-"), paths_first):
        if not (project.root / path.partition("::")[0]).exists():
            raise UsageError(f"there is no {path}. Give a path from the checkout's root, or choose by name with -k.")
    local = BuildOptions.for_this_machine(project)
    asked = BuildOptions.resolve(
        project, local.nccl, format_architectures(local.architectures), processor=machine.processor()
    )
    inputs = start_build(project, asked)
    base = locked_environment(project.locks, "test")
    generate_in_place(inputs)
    with inputs.store.cache.scratch() as scratch:
        environment = overlay(base, scratch / "environment")
        install_editable(project, environment, "--no-deps", "--offline")
        arguments = ["--junitxml=reports/tests/junit.xml", *pytest_options, *paths_first]
        if set(pytest_options) <= {"--slow"} and not (paths_first or asked.architectures):
            arguments += sharing_options()
        # Without CUDA kernels, tests must not find a GPU that is too old for them.
        variables = environment.variables() | ({} if asked.architectures else {"CUDA_VISIBLE_DEVICES": ""})
        status = run_pytest(environment.python, arguments, project.root, variables)
    if status == _PYTEST_NO_TESTS:
        raise UsageError("no test was selected. Check -k and the paths; a test that is marked slow needs --slow.")
    return 2 if status == _PYTEST_USAGE_ERROR else int(status != 0)
