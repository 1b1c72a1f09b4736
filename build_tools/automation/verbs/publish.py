"""Upload a release's wheels, if two builders have attested to the same bytes for each.

The pipeline runs this. The upload is twine's, with its variables: TWINE_PASSWORD, and TWINE_REPOSITORY_URL for
another index than the public one. On Buildkite the attestations are by default those of this pipeline's own jobs.
"""

import os
import sys
import zipfile
from pathlib import Path

from build_tools.arguments.checkout import ROOT, checkout
from build_tools.arguments.parser import argument, flag, option
from build_tools.arguments.values import IDENTITY, KEYS, reader
from build_tools.descriptions.tags import RELEASE_TAGS, release_version
from build_tools.shipping.provenance.attestation import verify
from build_tools.support import buildkite, process
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import sha256_file
from build_tools.support.git import git

_TWINE = (sys.executable, "-m", "twine", "--no-color")
_tag = reader(lambda text: text if release_version(text) else None, f"a release tag. Write it as {RELEASE_TAGS}")


def run(
    folders: list[Path] = argument("FOLDER", "two for each processor, with the artifacts of two agents"),
    tag: str = option("vX.Y.Z", "the release, whose version the wheels must have", _tag, required=True),
    check: bool = flag("make every check, and upload nothing"),
    key: list[Path] = KEYS,
    identity: str | None = IDENTITY,
) -> None:
    """If one of the wheels may not be published, none may."""
    if not (key or (identity := identity or buildkite.pipeline_url())):
        raise UsageError("a release needs two attestations. Say whose count, with a --key for each or with --identity.")
    if len(folders) % 2:
        raise UsageError(f"{folders[-1]} has no folder to be compared with. Name two for each processor.")
    built = [_only_wheel(folder) for folder in folders]
    wheels = [_agreed_wheel(*pair, tag, key, identity) for pair in zip(built[::2], built[1::2], strict=True)]
    if len({wheel.name for wheel in wheels}) < len(wheels):
        raise UsageError("two pairs of folders hold the same wheel. Name two for each processor.")
    for processor in checkout().pins.processors:
        if not any(wheel.stem.endswith(processor) for wheel in wheels):
            log.warning("Warning: this release has no wheel for %s. Name two more folders to give it one.", processor)
    if not check:
        _upload(wheels)
    log.info("Two builders attest to these bytes, which %s:", "may be published" if check else "are now published")
    for wheel in wheels:
        print(f"{sha256_file(wheel)}  {wheel.name}")


def _agreed_wheel(wheel: Path, other_wheel: Path, tag: str, keys: list[Path], identity: str | None) -> Path:
    first, second = verify(wheel, keys, identity), verify(other_wheel, keys, identity)
    if (builder := first.builder) == second.builder:
        raise ToolError(f"{builder} built both wheels. Give the release queue agents of its own, and build again.")
    if first.signer == second.signer:  # who could have written any builder's name
        raise ToolError(f"{first.signer} signed for both builders. Give each builder a key of its own.")
    if (wheel.name, first.sha256) != (other_wheel.name, second.sha256):
        raise ToolError(
            f"the two builders built different wheels:\n  {first.sha256}  {wheel}\n  {second.sha256}  {other_wheel}\n"
            "`nox -s reproduce -- FILE` names the member that differs."
        )
    if wheel.name.split("-")[1] != str(release_version(tag)):
        raise ToolError(f"{wheel.name} is not the version of the tag {tag!r}. Build it from that tag with --release.")
    # A Buildkite agent checks the tag's commit out, and does not fetch the tag.
    tagged = git(ROOT, "rev-parse", "--quiet", "--verify", f"refs/tags/{tag}^{{commit}}", success=(0, 1))
    commit = (tagged or git(ROOT, "rev-parse", "HEAD")).strip()
    # A pull request's jobs sign as the pipeline too, and may give their wheels any name.
    if any((each.commit, each.dirty) != (commit, False) for each in (first, second)):
        raise ToolError(f"{wheel.name} was not built from {commit} as it stands. Build the tag {tag!r} with --release.")
    process.run([*_TWINE, "check", "--strict", wheel], cure="The index would refuse this wheel's metadata.")
    return wheel


def _upload(wheels: list[Path]) -> None:
    """Upload to the index that twine's own variables name."""
    if not os.environ.get("TWINE_PASSWORD"):
        raise UsageError("TWINE_PASSWORD is not set. It is the Buildkite secret that holds the index's API token.")
    process.run(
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
