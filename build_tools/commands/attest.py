"""Sign a wheel's provenance into a file beside it, and print that file's path.

Run it where the wheel was built: it says that this machine built it. Without a key it signs as the Buildkite job,
through Sigstore. With a key it uses no network.
"""

import argparse
import os

from build_tools.shipping.provenance.attestation import attest
from build_tools.support.files import expanded

KEY_VARIABLE = "ENGINE_SIGNING_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("wheels", nargs="+", type=expanded, metavar="WHEEL")
    parser.add_argument(
        "--key",
        type=expanded,
        default=os.environ.get(KEY_VARIABLE) or None,
        metavar="PEM",
        help=f"the file of a P-256 private key (default: {KEY_VARIABLE})",
    )


def run(args: argparse.Namespace) -> None:
    for wheel in args.wheels:
        print(attest(wheel, args.key))
