"""Bootstrap local base and builder images, for a machine that can reach no image registry.

They are made from Debian's packages with debootstrap, which needs root. Once they exist, `image` and
`build_wheel --container` use them in place of the published Python and manylinux images.
"""

import argparse

from build_tools.automation.images.bootstrap import BASE_IMAGE, bootstrap
from build_tools.commands._checkout import checkout
from build_tools.making.wheel.container import BUILDER_IMAGE
from build_tools.support.containers.runtime import connect


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mirror", metavar="URL", help="a Debian mirror (default: debootstrap's own)")


def run(args: argparse.Namespace) -> None:
    """Print the two tags."""
    with connect() as runtime:
        bootstrap(runtime, checkout(), args.mirror)
    print(BASE_IMAGE, BUILDER_IMAGE, sep="\n")
