"""Upload a release's wheel, if two Buildkite agents built it identically.

The pipeline runs this. The upload is twine's, with its variables: TWINE_PASSWORD, and TWINE_REPOSITORY_URL for
another index than the public one.
"""

import argparse
import logging
from pathlib import Path

from build_tools.ci import release
from build_tools.ci.changes import RELEASE_TAG
from build_tools.files import sha256_file

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", type=Path, help="the folder of one agent's artifacts")
    parser.add_argument("second", type=Path, help="the folder of another agent's")
    parser.add_argument(
        "--tag", required=True, type=_tag, metavar="vX.Y.Z", help="the release, whose version the wheel must have"
    )
    parser.add_argument("--check", action="store_true", help="make every check, and upload nothing")


def run(args: argparse.Namespace) -> int:
    wheel = release.agreed_wheel(args.first, args.second, args.tag)
    if not args.check:
        release.upload(wheel)
    logger.info("Two agents built these bytes, which %s:", "may be published" if args.check else "are now published")
    print(f"{sha256_file(wheel)}  {wheel.name}")
    return 0


def _tag(text: str) -> str:
    if not RELEASE_TAG.fullmatch(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a release tag. Write it as v1.2.3")
    return text
