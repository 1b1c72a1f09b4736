"""Local base and builder images, made from Debian's packages where no image registry can be reached."""

import logging
import os
import platform
import shutil
import tempfile
from pathlib import Path

from build_tools.containers.engine import Engine
from build_tools.containers.images import build_image, ensure_image
from build_tools.errors import ToolError
from build_tools.files import ROOT
from build_tools.process import run

logger = logging.getLogger(__name__)

BASE_IMAGE = "localhost/pinion-base:latest"
BUILDER_IMAGE = "localhost/pinion-builder:latest"

_DEBIAN_WITH_PYTHON = {"3.11": "bookworm", "3.13": "trixie"}
_LEFT_OUT = ("./dev/*", "./var/cache/apt/*", "./var/lib/apt/lists/*", "./usr/share/locale/*", "./usr/share/man/*")


def bootstrap(engine: Engine, python: str, mirror: str | None) -> None:
    """Make BASE_IMAGE and BUILDER_IMAGE with that Python. No `mirror` means debootstrap's own default."""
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
        run([engine.name, "import", "--change", path, archive, BASE_IMAGE])
    arguments = {"BASE_IMAGE": BASE_IMAGE, "PYTHON_VERSION": python}
    build_image(engine, ROOT / "docker" / "builder.Dockerfile", BUILDER_IMAGE, arguments=arguments)


def find_debootstrap() -> str:
    """Its path, or a ToolError if it cannot work here."""
    debootstrap = shutil.which("debootstrap", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    if debootstrap is None or os.geteuid() != 0 or platform.machine() != "x86_64":
        raise ToolError("Bootstrapping needs debootstrap (`apt-get install debootstrap`) and root, on x86-64.")
    return debootstrap


def choose_image(engine: Engine, *, given: str | None, bootstrapped: str, published: str, offline: bool = False) -> str:
    """The user's choice, else the bootstrapped image if this machine has one, else the published one; pulled."""
    image = given or (bootstrapped if engine.has_image(bootstrapped) else published)
    logger.info("Using %s on %s%s.", image, engine.name, ", as bootstrapped here" if image == bootstrapped else "")
    if offline and not engine.has_image(image):
        raise ToolError(f"The build is offline, and {engine.name} lacks {image}. Bring it with `{engine.name} load`.")
    ensure_image(engine, image)
    return image
