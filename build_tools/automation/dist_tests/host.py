"""Runs the tests of one model in a process tree on this machine."""

import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from build_tools.arguments.parser import flag
from build_tools.arguments.values import timeout_option
from build_tools.automation.dist_tests.models import MODEL_LIST, Model
from build_tools.support.isolation import DEFAULT_TIMEOUT, Job, Result, Suite, gpu

NCCL_VARIABLES = ("ENGINE_NCCL_SO_PATH", "VLLM_NCCL_SO_PATH")
REQUIRE_WEIGHTS = flag("fail where a stand-in would be used")


@dataclass(frozen=True)
class Demands:
    require_weights: bool = REQUIRE_WEIGHTS
    require_gpu: bool = flag("fail where the CPU would be used")
    timeout: float = timeout_option("each model, its download included", DEFAULT_TIMEOUT)

    def flags(self) -> list[str]:
        """Which both the tests and `dist_tests` take."""
        wanted = {"--require-weights": self.require_weights, "--require-gpu": self.require_gpu or gpu.is_present()}
        return [name for name, is_wanted in wanted.items() if is_wanted]


@dataclass(frozen=True)
class HostPython:
    """A Python that has the wheel and pytest installed, and the environment variables to run it with."""

    python: Path
    variables: Mapping[str, str]
    demands: Demands

    def test(self, suite: Suite, model: Model, prefix: str = "") -> Result:
        """Add the model to `suite`, under its id after `prefix`."""
        command: list[str | Path] = [self.python, "-m", "pytest", MODEL_LIST.parent, *self.demands.flags()]
        command += [f"--model={model.source}", *([f"--variant={model.variant}"] if model.variant else [])]
        if model.stand_in:
            command.append(f"--stand-in={json.dumps(model.stand_in)}")
        if model.stand_in_only:
            command.append("--stand-in-only")
        return self.run(suite, prefix + model.id, command)

    def run(self, suite: Suite, name: str, command: list[str | Path]) -> Result:
        """Run a command in an empty folder, from where the source tree cannot be imported."""
        with tempfile.TemporaryDirectory(prefix="pinion-") as folder:
            # A killed job cannot remove its own temporary files, and a stand-in takes hundreds of MB.
            env = self._job_variables() | {"TMPDIR": folder}
            return suite.run(Job(name, command, self.demands.timeout, env=env, cwd=Path(folder), uses_gpu=True))

    def _job_variables(self) -> dict[str, str]:
        # An inherited PYTEST_ADDOPTS could deselect the very tests that would fail.
        env = {name: value for name, value in self.variables.items() if not name.startswith("PYTEST_")}
        env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        paths = [Path(path).resolve() for path in env.pop("PYTHONPATH", "").split(os.pathsep) if path]
        if kept := [str(path) for path in paths if not (path / "build_tools").is_dir()]:
            env["PYTHONPATH"] = os.pathsep.join(kept)
        # These were written relative to the caller's folder.
        for name in (*NCCL_VARIABLES, "HF_HOME", "HF_HUB_CACHE"):
            if env.get(name) and Path(env[name]).exists():
                env[name] = str(Path(env[name]).absolute())
        return env
