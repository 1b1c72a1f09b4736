"""Install the xformers and flash-attn extras from their lock, beside the pinned torch, and load them.

This needs no GPU, but downloads torch's CUDA build, which the extras link against.
"""

import subprocess
from pathlib import Path

from build_tools.arguments.checkout import checkout, chosen_wheel, wheel_option
from build_tools.automation.installed import installed
from build_tools.fetch.environments import locked_environment, run_uv


def run(wheel: Path | None = wheel_option()) -> int:
    project, pins, wheel = checkout(), checkout().pins, chosen_wheel(wheel)
    extras = locked_environment(project.locks, "extras")
    wanted = [f"{wheel}[{','.join(pins.project['optional-dependencies'])}]", f"torch=={pins['torch']}"]
    # The lock is installed without resolving. With nothing to fetch from, this succeeds only if it lacks nothing.
    run_uv(
        project.locks,
        *("pip", "install", "--dry-run", "--offline", "--no-cache", f"--python={extras.python}", *wanted),
        cure="The lock does not satisfy the wheel's extras. Regenerate it with `nox -s pins`.",
    )
    with installed(project.locks, wheel, "extras") as environment:
        probe = [environment.python, project.root / "tests" / "support" / "extras_probe.py"]
        return int(subprocess.run(probe, cwd=environment.path.parent, env=environment.variables()).returncode != 0)
