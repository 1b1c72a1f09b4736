"""Check on the installed wheel that 2 ranks match 1 rank and transformers.

TEST_DIST_MODEL names the models: hub ids or folders, separated by commas. Unset, it means the small ones in
tests/distributed/models.toml. Each model runs alone, in a fresh process tree or container.
"""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import distributions
from pathlib import Path

from build_tools.arguments.checkout import checkout, chosen_wheel, reports_option, wheel_option
from build_tools.arguments.parser import flag, option
from build_tools.automation.dist_tests.host import Demands, HostPython
from build_tools.automation.dist_tests.models import chosen_models
from build_tools.support.errors import UsageError
from build_tools.support.isolation import Suite


def run(
    demands: Demands,
    wheel: Path | None = wheel_option(one_of="source"),
    current_env: bool = flag("test the wheel that this Python has installed", one_of="source"),
    image: str | None = option("TAG", "test the wheel in this test image, in one container a model", one_of="source"),
    reports: Path = reports_option("dist_tests"),
    verbose: bool = flag("show each model's log as it is written"),
) -> int:
    models = chosen_models()
    with Suite("dist_tests", reports, echo=verbose) as suite, ExitStack() as stack:
        # Each branch imports its own libraries, so that --current-env needs neither the container's nor the build's.
        if current_env:
            if absent := [name for name in ("pinion-engine", "pytest") if not any(distributions(name=name))]:
                cure = "Install the wheel and pytest there, or leave the option out."
                raise UsageError(f"--current-env: {sys.executable} does not have {absent[0]}. {cure}")
            test: Callable[..., object] = HostPython(Path(sys.executable), os.environ, demands).test
        elif image is not None:
            from build_tools.automation.dist_tests.container import Container
            from build_tools.support.containers.runtime import connect

            test = Container(stack.enter_context(connect()), image, demands).test
        else:
            from build_tools.automation.installed import installed

            environment = stack.enter_context(installed(checkout().locks, chosen_wheel(wheel), "test"))
            test = HostPython(environment.python, environment.variables(), demands).test
        for model in models:
            test(suite, model)
    return suite.exit_status
