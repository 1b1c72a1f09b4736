"""Upload a release's wheels, if two builders have attested to the same bytes for each.

The pipeline runs this. The upload is twine's, with its variables: TWINE_PASSWORD, and TWINE_REPOSITORY_URL for
another index than the public one. On Buildkite the attestations are by default those of this pipeline's own jobs.
"""

import argparse
import logging
from functools import partial
from pathlib import Path

from build_tools.automation.ci import release
from build_tools.commands._checkout import checkout
from build_tools.commands._signers import add_signer_options
from build_tools.descriptions.tags import RELEASE_TAGS, release_version
from build_tools.shipping.provenance.attestation import verify
from build_tools.support import buildkite
from build_tools.support.errors import UsageError
from build_tools.support.files import sha256_file

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", type=Path, help="the folder of one agent's artifacts")
    parser.add_argument("second", type=Path, help="the folder of another agent's")
    parser.add_argument("more", nargs="*", type=Path, metavar="FOLDER", help="two more for each further processor")
    parser.add_argument(
        "--tag", required=True, type=_tag, metavar="vX.Y.Z", help="the release, whose version the wheels must have"
    )
    parser.add_argument("--check", action="store_true", help="make every check, and upload nothing")
    add_signer_options(parser, required=False)


def run(args: argparse.Namespace) -> None:
    identity = None if args.key else args.identity or buildkite.pipeline_url()
    if not (args.key or identity):
        raise UsageError("a release needs two attestations. Say whose count, with a --key for each or with --identity.")
    check = partial(verify, key_files=args.key, identity=identity)
    wheels = release.agreed_wheels(checkout(), [args.first, args.second, *args.more], args.tag, check)
    if not args.check:
        release.upload(wheels)
    logger.info(
        "Two builders attest to these bytes, which %s:", "may be published" if args.check else "are now published"
    )
    for wheel in wheels:
        print(f"{sha256_file(wheel)}  {wheel.name}")


def _tag(text: str) -> str:
    if not release_version(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a release tag. Write it as {RELEASE_TAGS}")
    return text
