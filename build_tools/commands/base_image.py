"""Bootstrap local base and builder images, for a machine that can reach no image registry.

They are made from Debian's packages with debootstrap, which needs root. Once they exist, `image` and
`build_wheel --container` use them in place of the published Python and manylinux images.
"""

import argparse

from build_tools.containers.bootstrap import BASE_IMAGE, BUILDER_IMAGE, bootstrap
from build_tools.containers.engine import connect
from build_tools.pins.declared import read_pins


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument("--mirror", metavar="URL", help="a Debian mirror (default: debootstrap's own)")


def run(args: argparse.Namespace) -> int:
    """Print the two tags."""
    with connect() as engine:
        bootstrap(engine, read_pins()["python"], args.mirror)
    print(BASE_IMAGE, BUILDER_IMAGE, sep="\n")
    return 0
