"""Publishes a wheel, provided that two agents built the same bytes from the tag."""

import os
import sys
import zipfile
from pathlib import Path

from build_tools.ci.pipeline import AGENT_FILE
from build_tools.errors import ToolError, UsageError
from build_tools.files import sha256_file
from build_tools.process import run

_TWINE = (sys.executable, "-m", "twine", "--no-color")


def agreed_wheel(first: Path, second: Path, tag: str) -> Path:
    """Return the wheel that both artifact folders hold, or raise with the reason that it may not be published."""
    (agent, wheel), (other_agent, other_wheel) = _read_build(first), _read_build(second)
    if agent == other_agent:
        raise ToolError(f"agent {agent} built both wheels. Give the release queue agents of its own, and build again.")
    digest, other_digest = sha256_file(wheel), sha256_file(other_wheel)
    if (wheel.name, digest) != (other_wheel.name, other_digest):
        raise ToolError(
            f"the two agents built different wheels:\n  {digest}  {wheel}\n  {other_digest}  {other_wheel}\n"
            "`nox -s reproduce -- FILE` names the member that differs."
        )
    if f"v{wheel.name.split('-')[1]}" != tag:
        raise ToolError(f"{wheel.name} is not the version of the tag {tag!r}. Build it from that tag with --release.")
    run([*_TWINE, "check", "--strict", wheel], cure="The index would refuse this wheel's metadata.")
    return wheel


def upload(wheel: Path) -> None:
    """Upload to the index that twine's own variables name."""
    if not os.environ.get("TWINE_PASSWORD"):
        raise UsageError("TWINE_PASSWORD is not set. It is the Buildkite secret that holds the index's API token.")
    run(
        [*_TWINE, "upload", "--non-interactive", "--disable-progress-bar", wheel],
        env={"TWINE_USERNAME": "__token__", **os.environ},
        cure="Check the token, and whether the index already has this version.",
    )


def _read_build(folder: Path) -> tuple[str, Path]:
    wheels = list(folder.glob("*-*.whl"))
    if len(wheels) != 1:
        raise UsageError(f"{folder} holds {len(wheels)} wheels, not one. Name the artifacts of a wheel step.")
    if not zipfile.is_zipfile(wheels[0]):
        raise ToolError(f"{wheels[0]} is damaged. Run the step that built it again.")
    record = folder / AGENT_FILE
    if not record.is_file() or not (agent := record.read_text(encoding="utf-8").strip()):
        raise ToolError(f"{record} is missing or empty. Only a wheel that a Buildkite agent built can be published.")
    return agent, wheels[0]
