"""Build the wheel with cibuildwheel, in a container that has no network and nothing compiled from before."""

import configparser
import csv
import io
import os
import shlex
import shutil
import signal
import subprocess
import sys
from importlib import resources, util
from pathlib import Path

from build_tools.descriptions.derived import python_tag
from build_tools.descriptions.locks import Locks
from build_tools.descriptions.target import X86
from build_tools.fetch.wheelhouse import wheelhouse
from build_tools.making.wheel.inputs import BuildInputs
from build_tools.making.wheel.release import has_own_tools
from build_tools.making.wheel.sdist import pack_sdist
from build_tools.native.plan import REMOTE_CACHE
from build_tools.support import machine
from build_tools.support.console import VERBOSE_VARIABLE
from build_tools.support.containers.images import choose_image
from build_tools.support.containers.runtime import connect
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import write_text

BUILDER_IMAGE = "localhost/pinion-builder:latest"  # of `nox -s base_image`
IMAGE_VARIABLE = "CIBW_MANYLINUX_X86_64_IMAGE"


def build_in_container(inputs: BuildInputs, scratch: Path) -> Path:
    """Build an sdist of these inputs into a wheel in `scratch`, and return it unaudited."""
    project, options, store, pins = inputs.project, inputs.options, inputs.store, inputs.project.pins
    if machine.processor() != X86:
        raise UsageError("the container is for x86-64, where it builds the Arm wheel too. Leave out --container.")
    if options.toolchain != "pinned":
        raise UsageError("the container has only the pinned toolchain. Unset ENGINE_TOOLCHAIN, or omit --container.")
    if util.find_spec("cibuildwheel") is None:
        raise ToolError("--container needs cibuildwheel, and so Python 3.11 or later. Run the tools with such a one.")
    with connect() as runtime:
        wanted = os.environ.get(IMAGE_VARIABLE)
        image = choose_image(
            runtime,
            given=wanted and pinned_image(wanted),
            bootstrapped=BUILDER_IMAGE,
            published=pinned_image(pins.pyproject.tool.cibuildwheel.get("manylinux-x86_64-image", "manylinux_2_28")),
            offline=options.offline,
        )
    inputs.fill_cache()
    is_shared = bool(options.remote_storage)
    if is_shared and str(options.remote_storage).startswith("file:"):
        raise UsageError(f"the container cannot see the folder in {REMOTE_CACHE}. Name a server, or unset it.")
    create_arguments = [
        f"--network={'host' if is_shared else 'none'}",
        "--security-opt=label=disable",  # SELinux would keep the container from reading the mounts.
        _mount(store.cache.folder("downloads"), "/cache/downloads"),
        _mount(wheelhouse(store, project.locks.tool, "build", pins["python"]), "/wheelhouse"),
        "--env=ENGINE_BUILD_CACHE=/cache",
        f"--env=ENGINE_OFFLINE={int(not is_shared)}",
        f"--env={VERBOSE_VARIABLE}=1",  # A log would go with the container.
        "--env=PIP_FIND_LINKS=/wheelhouse",
        "--env=PIP_NO_INDEX=1",
        # pyproject.toml passes them on too, unless it is older than some of them.
        *(f"--env={name}={value}" for name, value in options.variables().items() if name != REMOTE_CACHE),
        f"--env={REMOTE_CACHE}",  # by name, as cibuildwheel prints these words and it may hold a password
    ]
    # Other CIBW_ variables would overrule pyproject.toml, and with it the promise of the same bytes.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("CIBW_")}
    variables |= options.variables() | {
        "SOURCE_DATE_EPOCH": str(inputs.tree.source.timestamp),
        IMAGE_VARIABLE: image,
        "CIBW_BUILD": f"{python_tag(pins['python'])}-manylinux_{X86}",
        "CIBW_BUILD_FRONTEND": "pip",
        "CIBW_REPAIR_WHEEL_COMMAND": "",  # The wheel is tagged and complete as built.
        "CIBW_BUILD_VERBOSITY": "1",  # or pip would hide the compilers' progress
    }
    if not has_own_tools(project.root):  # The address that the project names for them is out of reach there.
        create_arguments += [_mount(_copy_tools(scratch / "tools", inputs.tool), "/tools"), "--env=PYTHONPATH=/tools"]
        variables["CIBW_BEFORE_BUILD"] = "pip install --quiet --requirement /tools/build_tools/locks/build.txt"
        variables["CIBW_BUILD_FRONTEND"] = "pip; args: --no-build-isolation"
    engine = f"{runtime.name}; disable_host_mount: true; create_args: {shlex.join(create_arguments)}"
    sdist = pack_sdist(inputs.tree, scratch)
    command = [sys.executable, "-m", "cibuildwheel", "--platform=linux", f"--output-dir={scratch}", str(sdist)]
    if status := _run(command, variables | {"CIBW_CONTAINER_ENGINE": engine}):
        raise ToolError(f"cibuildwheel ended with status {status}. Its log above says why.")
    return next(scratch.glob("*.whl"))


def pinned_image(name: str) -> str:
    """cibuildwheel's digest pin for a name such as manylinux_2_28. Any other name stands for itself."""
    pins = configparser.ConfigParser(inline_comment_prefixes=["#"])
    pins.read_string((resources.files("cibuildwheel") / "resources" / "pinned_docker_images.cfg").read_text("utf-8"))
    return pins["x86_64"].get(name, name)


def _copy_tools(folder: Path, release: str) -> Path:
    """These tools, as they would be installed."""
    shutil.copytree(Locks.own().root, folder / "build_tools", ignore=shutil.ignore_patterns("__pycache__"))
    write_text(folder / "pinion_build.dist-info/METADATA", f"Name: pinion-build\nVersion: {release}\n")
    return folder


def _mount(source: Path, target: str) -> str:
    """Read-only, because what the container's root wrote into the cache its owner could not remove."""
    fields = io.StringIO()
    csv.writer(fields, lineterminator="").writerow(["type=bind", f"source={source}", f"target={target}", "readonly"])
    return f"--mount={fields.getvalue()}"


def _run(command: list[str], variables: dict[str, str]) -> int:
    """On an interrupt, cibuildwheel gets exactly one of its own, and the time to remove its container."""
    process = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True)
    try:
        return process.wait()
    except KeyboardInterrupt:
        os.killpg(process.pid, signal.SIGINT)
        process.wait()
        raise
