"""An Arm Python with the wheel installed, which runs on this machine under qemu."""

import shlex
import sys
from pathlib import Path

from build_tools.descriptions.locks import replace_entry
from build_tools.descriptions.project import Project
from build_tools.descriptions.target import ARM
from build_tools.fetch.environments import run_uv
from build_tools.fetch.store import Store
from build_tools.fetch.unpacked import conda_prefix, conda_tool
from build_tools.support.files import fingerprint, write_text
from build_tools.support.process import run

# A server's core. torch's own Arm wheel dies on older ones, and wider vectors only slow the emulation.
_CPU = "neoverse-n1"


def emulated_python(project: Project, wheel: Path, folder: Path) -> Path:
    """A program in `folder` that is used as Python is. It has the tests' locked packages, and Arm's pinned torch."""
    store, locked = Store(), project.locks.inputs().on(ARM)
    qemu = conda_tool(store, project.locks, "qemu", f"qemu-execve-{ARM}")
    python = conda_prefix(store, f"python-{ARM}", locked.conda("python"))
    version = ".".join(project.pins[f"python:{ARM}"].split(".")[:2])
    # The rest of that lock suits any processor.
    lock = replace_entry(project.locks.text("test-cpu"), "torch")

    def install(target: Path, *what: str | Path) -> None:
        platform = (
            f"--python-platform={ARM}-manylinux_2_28",
            f"--python-version={version}",
            f"--python={sys.executable}",
        )
        run_uv(project.locks, "pip", "install", f"--target={target}", *platform, "--no-deps", "--link-mode=copy", *what)

    def fill(packages: Path) -> None:
        write_text(packages / "lock.txt", lock)
        install(packages, "--require-hashes", "--requirement", packages / "lock.txt")
        install(packages, *map(store.fetch, locked.wheels("torch")))
        # Bytecode suits any processor, and this Python writes it many times faster.
        run([sys.executable, "-m", "compileall", "-qq", "-j0", packages], success=(0, 1))

    packages = store.cache.entry(
        "environments", f"test-{ARM}-{fingerprint(lock, version, locked.wheels('torch'))}", fill
    )
    install(folder / "wheel", wheel)
    program = folder / "python"
    variables = [f"PYTHONHOME={python}", f"PYTHONPATH={folder / 'wheel'}:{packages}", f"LD_LIBRARY_PATH={python}/lib"]
    # With -0 Python takes this script for its own program, so the processes that it starts are emulated too.
    words = [qemu, "-cpu", _CPU, "-L", python / f"{ARM}-conda-linux-gnu/sysroot", "-0", program]
    words += [word for variable in variables for word in ("-E", variable)]
    write_text(program, f'#!/bin/sh\nexec {shlex.join(map(str, [*words, python / "bin/python"]))} "$@"\n')
    program.chmod(0o755)
    return program
