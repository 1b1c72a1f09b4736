"""What the backend builds when pip, uv or build asks."""

import importlib.util
import os
from pathlib import Path

from build_tools.descriptions.project import Project
from build_tools.making.wheel.assemble import assemble_wheel
from build_tools.making.wheel.build import start_build
from build_tools.making.wheel.editable import editable_wheel
from build_tools.making.wheel.expectation import Expectation
from build_tools.making.wheel.gate import gate
from build_tools.making.wheel.generated import generate_in_place
from build_tools.making.wheel.options import BuildOptions
from build_tools.making.wheel.prebuilt import PREBUILT_VARIABLE, find_prebuilt, unpack_prebuilt
from build_tools.support.console import log
from build_tools.support.errors import UsageError
from build_tools.support.files import move
from build_tools.support.timing import Timings


def wheel_for_pip(project: Project, out: Path) -> Path:
    if os.environ.get(PREBUILT_VARIABLE):
        raise UsageError(f"{PREBUILT_VARIABLE} is for editable installs. Unset it, or install that wheel itself.")
    inputs = start_build(project, BuildOptions.for_pip(project))
    expectation = Expectation.of(inputs)
    with inputs.store.cache.scratch() as scratch:
        wheel = assemble_wheel(inputs, scratch, Timings())
        # An installed pinion-build brings it. The backend's own requirements are only what decides the bytes.
        if importlib.util.find_spec("auditwheel"):
            gate(wheel, inputs, expectation)
        else:
            expectation.require(wheel)
            log.info("The wheel matches the project. It is not audited, since auditwheel is not installed.")
        move(wheel, out / wheel.name)
    return out / wheel.name


def editable_for_pip(project: Project, out: Path) -> Path:
    if wheel := os.environ.get(PREBUILT_VARIABLE):
        unpack_prebuilt(project, find_prebuilt(project, wheel))
    else:
        generate_in_place(start_build(project, BuildOptions.for_pip(project, editable=True)))
    return editable_wheel(project, out)
