"""Runs the tests of one model in a container of the test image."""

import os
import sys
import tempfile
import time
import xml.etree.ElementTree as ET
from dataclasses import dataclass
from pathlib import Path

from build_tools.arguments.checkout import ROOT
from build_tools.automation.dist_tests.host import NCCL_VARIABLES, Demands
from build_tools.automation.dist_tests.models import Model
from build_tools.support.containers.runtime import Runtime
from build_tools.support.isolation import NOTE_VARIABLE, Job, Result, Status, Suite, gpu

# The runner inside enforces the timeout, because only it can reach the ranks' stacks. This is its time to finish.
_MARGIN_SECONDS = 120
_REPORTS = "/reports"
_PASSED_ON = ("HF_", "NCCL_", "ENGINE_", "CUDA_VISIBLE_DEVICES", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_FILE_VARIABLES = (*NCCL_VARIABLES, "SSL_CERT_FILE", "HF_TOKEN_PATH")


@dataclass(frozen=True)
class Container:
    """An image that has the wheel and pytest installed. The tests are those of the checkout."""

    runtime: Runtime
    image: str
    demands: Demands

    def test(self, suite: Suite, model: Model) -> Result:
        command = ["python", "-m", "build_tools", "dist_tests", "--current-env", "--verbose", *self.demands.flags()]
        command += [f"--reports={_REPORTS}", f"--timeout={self.demands.timeout}"]
        env = {name: value for name, value in os.environ.items() if name.upper().startswith(_PASSED_ON)}
        env.pop(NOTE_VARIABLE, None)
        # The user has no entry in the image's /etc/passwd, where torch would look for a name.
        env |= {"TEST_DIST_MODEL": model.id, "HOME": "/tmp", "USER": "pinion"}
        notes = (f"in a container of {self.image}",)
        job = Job(model.id, command, self.demands.timeout + _MARGIN_SECONDS, env=env, uses_gpu=True, notes=notes)
        return suite.run(job, self._run)

    def _run(self, job: Job, log: Path, echo: bool) -> Result:
        variables, mounts = _shared_paths()
        if Path(job.name).is_absolute():
            mounts[Path(job.name)] = f"{job.name}:ro"
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="pinion-") as reports, log.open("w", encoding="utf-8") as output:

            def write(line: str) -> None:
                for file in (output, sys.stderr) if echo else (output,):
                    print(line.rstrip("\n"), file=file, flush=True)

            try:
                exit_code = self.runtime.run(
                    self.image,
                    [str(word) for word in job.command],
                    log=write,
                    timeout=job.timeout,
                    environment={**(job.env or {}), **variables},
                    mounts=mounts | {Path(reports): _REPORTS},
                    gpus=gpu.is_present(),
                    user=self._user(),
                )
            except TimeoutError:
                return Result(job.name, Status.TIMED_OUT, time.monotonic() - started, None, job.notes, log)
            status, notes = _read_outcome(Path(reports, "junit.xml"), exit_code)
        return Result(job.name, status, time.monotonic() - started, exit_code, job.notes + notes, log)

    def _user(self) -> str:
        """The user inside whose files belong to the caller outside, as those in the hub's cache must."""
        rootless = "name=rootless" in (self.runtime.client.info().get("SecurityOptions") or ())
        return "0:0" if rootless else f"{os.getuid()}:{os.getgid()}"


def _shared_paths() -> tuple[dict[str, str], dict[Path, str]]:
    """The variables that name this machine's files, and the mounts that keep them true inside."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folders = {"HF_HOME": cache / "huggingface"}
    folders |= {name: Path(value) for name in ("HF_HOME", "HF_HUB_CACHE") if (value := os.environ.get(name))}
    files = {name: Path(value) for name in _FILE_VARIABLES if (value := os.environ.get(name))}
    paths = {name: path.expanduser().absolute() for name, path in (folders | files).items()}
    mounts = {ROOT / name: f"/pinion/{name}:ro" for name in ("build_tools", "tests")}
    for name, path in paths.items():
        if name in folders:
            path.mkdir(parents=True, exist_ok=True)
            mounts[path] = str(path)
        elif path.exists():
            mounts[path] = f"{path}:ro"
    return {name: str(path) for name, path in paths.items()}, mounts


def _read_outcome(junit: Path, exit_code: int) -> tuple[Status, tuple[str, ...]]:
    if not junit.exists():
        return Status.FAILED, ("no test ran. Build the image with `nox -s image -- --target test`",)
    report = ET.parse(junit)
    notes = tuple(note.attrib["value"] for note in report.iter("property"))
    failure = report.find(".//failure")
    if failure is not None:
        return Status(failure.attrib["type"]), notes
    return Status.FAILED if exit_code else Status.PASSED, notes
