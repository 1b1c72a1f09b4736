"""Publishes a release, provided that two builders attest to the same bytes for each of the tag's wheels."""

import logging
import os
import sys
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

from build_tools.descriptions.project import Project
from build_tools.descriptions.tags import release_version
from build_tools.shipping.provenance.attestation import Attestation
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.git import git
from build_tools.support.process import run

log = logging.getLogger(__name__)

_TWINE = (sys.executable, "-m", "twine", "--no-color")


def agreed_wheels(
    project: Project, folders: Sequence[Path], tag: str, verify: Callable[[Path], Attestation]
) -> list[Path]:
    """The wheel of each pair of artifact folders. If one of them may not be published, none may."""
    if len(folders) % 2:
        raise UsageError(f"{folders[-1]} has no folder to be compared with. Name two for each processor.")
    built = [_only_wheel(folder) for folder in folders]
    # A Buildkite agent checks the tag's commit out, and does not fetch the tag.
    tagged = git(project.root, "rev-parse", "--quiet", "--verify", f"refs/tags/{tag}^{{commit}}", success=(0, 1))
    commit = (tagged or git(project.root, "rev-parse", "HEAD")).strip()
    wheels = [_agreed_wheel(*pair, tag, commit, verify) for pair in zip(built[::2], built[1::2], strict=True)]
    if len({wheel.name for wheel in wheels}) < len(wheels):
        raise UsageError("two pairs of folders hold the same wheel. Name two for each processor.")
    for processor in project.pins.processors:
        if not any(wheel.stem.endswith(processor) for wheel in wheels):
            log.warning("Warning: this release has no wheel for %s. Name two more folders to give it one.", processor)
    return wheels


def _agreed_wheel(wheel: Path, other_wheel: Path, tag: str, commit: str, verify: Callable[[Path], Attestation]) -> Path:
    first, second = verify(wheel), verify(other_wheel)
    if (builder := first.provenance.builder) == second.provenance.builder:
        raise ToolError(f"{builder} built both wheels. Give the release queue agents of its own, and build again.")
    if first.signer == second.signer:  # who could have written any builder's name
        raise ToolError(f"{first.signer} signed for both builders. Give each builder a key of its own.")
    digest, other_digest = first.provenance.sha256, second.provenance.sha256
    if (wheel.name, digest) != (other_wheel.name, other_digest):
        raise ToolError(
            f"the two builders built different wheels:\n  {digest}  {wheel}\n  {other_digest}  {other_wheel}\n"
            "`nox -s reproduce -- FILE` names the member that differs."
        )
    if wheel.name.split("-")[1] != str(release_version(tag)):
        raise ToolError(f"{wheel.name} is not the version of the tag {tag!r}. Build it from that tag with --release.")
    # A pull request's jobs sign as the pipeline too, and may give their wheels any name.
    if any((each.commit, each.provenance.dirty) != (commit, False) for each in (first, second)):
        raise ToolError(f"{wheel.name} was not built from {commit} as it stands. Build the tag {tag!r} with --release.")
    run([*_TWINE, "check", "--strict", wheel], cure="The index would refuse this wheel's metadata.")
    return wheel


def upload(wheels: Sequence[Path]) -> None:
    """Upload to the index that twine's own variables name."""
    if not os.environ.get("TWINE_PASSWORD"):
        raise UsageError("TWINE_PASSWORD is not set. It is the Buildkite secret that holds the index's API token.")
    run(
        [*_TWINE, "upload", "--non-interactive", "--disable-progress-bar", *wheels],
        env={"TWINE_USERNAME": "__token__", **os.environ},
        cure="Check the token, and whether the index has this version. If it took one wheel, publish the other alone.",
    )


def _only_wheel(folder: Path) -> Path:
    wheels = list(folder.glob("*-*.whl"))
    if len(wheels) != 1:
        raise UsageError(f"{folder} holds {len(wheels)} wheels, not one. Name the artifacts of a wheel step.")
    if not zipfile.is_zipfile(wheels[0]):
        raise ToolError(f"{wheels[0]} is damaged. Run the step that built it again.")
    return wheels[0]
