"""Bootstrap local base and builder images, for a machine that can reach no image registry.

They are made from Debian's packages with debootstrap, which needs root. Once they exist, `image` and
`build_wheel --container` use them in place of the published Python and manylinux images.
"""

import os
import platform
import shutil
import tempfile
from pathlib import Path

from build_tools.arguments.checkout import ROOT, checkout
from build_tools.arguments.parser import option
from build_tools.making.wheel.container import BUILDER_IMAGE
from build_tools.support import process
from build_tools.support.console import log
from build_tools.support.containers.images import build_image
from build_tools.support.containers.runtime import connect
from build_tools.support.errors import ToolError

BASE_IMAGE = "localhost/pinion-base:latest"

_DEBIAN_WITH_PYTHON = {"3.11": "bookworm", "3.13": "trixie"}
_LEFT_OUT = ("./dev/*", "./var/cache/apt/*", "./var/lib/apt/lists/*", "./usr/share/locale/*", "./usr/share/man/*")


def run(mirror: str | None = option("URL", "a Debian mirror (default: debootstrap's own)")) -> None:
    if (python := checkout().pins["python"]) not in _DEBIAN_WITH_PYTHON:
        known = " or ".join(_DEBIAN_WITH_PYTHON)
        raise ToolError(f"No Debian release has the pinned Python {python}. Pin {known}, or use a registry's images.")
    with connect() as runtime, tempfile.TemporaryDirectory(prefix="pinion-base-") as scratch:
        debootstrap, suite = find_debootstrap(), _DEBIAN_WITH_PYTHON[python]
        root, archive = Path(scratch, "root"), Path(scratch, "root.tar")
        log.info("Installing Debian %s with Python %s; this takes a minute or two.", suite, python)
        options = ["--variant=minbase", "--force-check-gpg", "--include=ca-certificates,python3,python3-venv"]
        # In a namespace of its own, debootstrap's mounts cannot outlive it inside a folder that is then deleted.
        process.run(
            ["unshare", "--mount", debootstrap, *options, suite, root, *([mirror] if mirror else [])],
            cure="Check that a Debian mirror can be reached, or name one with --mirror.",
        )
        process.run(["tar", "--create", "--file", archive, *(f"--exclude={each}" for each in _LEFT_OUT), "."], cwd=root)
        path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        process.run([runtime.name, "import", "--change", path, archive, BASE_IMAGE])
        arguments = {"BASE_IMAGE": BASE_IMAGE, "PYTHON_VERSION": python}
        build_image(runtime, ROOT / "docker" / "builder.Dockerfile", BUILDER_IMAGE, arguments=arguments)
    print(BASE_IMAGE, BUILDER_IMAGE, sep="\n")


def find_debootstrap() -> str:
    """Its path, or a ToolError if it cannot work here."""
    debootstrap = shutil.which("debootstrap", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    if debootstrap is None or os.geteuid() != 0 or platform.machine() != "x86_64":
        raise ToolError("Bootstrapping needs debootstrap (`apt-get install debootstrap`) and root, on x86-64.")
    return debootstrap
