"""Run the test suite against this checkout, compiling only the kernels that this machine can run."""

import itertools

from build_tools.arguments.checkout import checkout
from build_tools.arguments.parser import argument, flag, option
from build_tools.automation.pytest_run import run_pytest, sharing_options
from build_tools.descriptions.target import format_architectures
from build_tools.fetch.environments import locked_environment, overlay
from build_tools.making.wheel.build import start_build
from build_tools.making.wheel.editable import install_editable
from build_tools.making.wheel.generated import generate_in_place
from build_tools.making.wheel.options import BuildOptions
from build_tools.support import machine
from build_tools.support.errors import UsageError

_PYTEST_USAGE_ERROR, _PYTEST_NO_TESTS = 4, 5


def run(
    slow: bool = flag("add the container, reproduction, soak and harness tests"),
    k: str | None = option("EXPRESSION", "only the tests whose names match, as in pytest"),
    words: list[str] = argument("PATH", "test files; after `--`, any option of pytest", nargs="*"),
) -> int:
    if k and any(word.startswith("-k") for word in words):
        raise UsageError("-k is given twice, and pytest would drop the first. Join them with `and`.")
    project, chosen = checkout(), ["-k", k, *words] if k else words
    # After an option, a word may be its value.
    for path in itertools.takewhile(lambda word: not word.startswith("-"), words):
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
        arguments = ["--junitxml=reports/tests/junit.xml", *["--slow"] * slow, *chosen]
        if not (chosen or asked.architectures):
            arguments += sharing_options()
        # Without CUDA kernels, tests must not find a GPU that is too old for them.
        variables = environment.variables() | ({} if asked.architectures else {"CUDA_VISIBLE_DEVICES": ""})
        status = run_pytest(environment.python, arguments, project.root, variables)
    if status == _PYTEST_NO_TESTS:
        raise UsageError("no test was selected. Check -k and the paths; a test that is marked slow needs --slow.")
    return 2 if status == _PYTEST_USAGE_ERROR else int(status != 0)
