"""Local base and builder images, made from Debian's packages where no image registry can be reached."""

import logging
import os
import platform
import shutil
import tempfile
from pathlib import Path

from build_tools.descriptions.project import Project
from build_tools.making.wheel.container import BUILDER_IMAGE
from build_tools.support.containers.images import build_image
from build_tools.support.containers.runtime import Runtime
from build_tools.support.errors import ToolError
from build_tools.support.process import run

logger = logging.getLogger(__name__)

BASE_IMAGE = "localhost/pinion-base:latest"

_DEBIAN_WITH_PYTHON = {"3.11": "bookworm", "3.13": "trixie"}
_LEFT_OUT = ("./dev/*", "./var/cache/apt/*", "./var/lib/apt/lists/*", "./usr/share/locale/*", "./usr/share/man/*")


def bootstrap(runtime: Runtime, project: Project, mirror: str | None) -> None:
    """Make BASE_IMAGE and BUILDER_IMAGE with the pinned Python. No `mirror` means debootstrap's own default."""
    python = project.pins["python"]
    if python not in _DEBIAN_WITH_PYTHON:
        known = " or ".join(_DEBIAN_WITH_PYTHON)
        raise ToolError(f"No Debian release has the pinned Python {python}. Pin {known}, or use a registry's images.")
    debootstrap = find_debootstrap()
    suite = _DEBIAN_WITH_PYTHON[python]
    with tempfile.TemporaryDirectory(prefix="pinion-base-") as scratch:
        root, archive = Path(scratch, "root"), Path(scratch, "root.tar")
        logger.info("Installing Debian %s with Python %s; this takes a minute or two.", suite, python)
        options = ["--variant=minbase", "--force-check-gpg", "--include=ca-certificates,python3,python3-venv"]
        # In a namespace of its own, debootstrap's mounts cannot outlive it inside a folder that is then deleted.
        run(
            ["unshare", "--mount", debootstrap, *options, suite, root, *([mirror] if mirror else [])],
            cure="Check that a Debian mirror can be reached, or name one with --mirror.",
        )
        run(["tar", "--create", "--file", archive, "--directory", root, *(f"--exclude={x}" for x in _LEFT_OUT), "."])
        path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        run([runtime.name, "import", "--change", path, archive, BASE_IMAGE])
    arguments = {"BASE_IMAGE": BASE_IMAGE, "PYTHON_VERSION": python}
    build_image(runtime, project.root / "docker" / "builder.Dockerfile", BUILDER_IMAGE, arguments=arguments)


def find_debootstrap() -> str:
    """Its path, or a ToolError if it cannot work here."""
    debootstrap = shutil.which("debootstrap", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    if debootstrap is None or os.geteuid() != 0 or platform.machine() != "x86_64":
        raise ToolError("Bootstrapping needs debootstrap (`apt-get install debootstrap`) and root, on x86-64.")
    return debootstrap
