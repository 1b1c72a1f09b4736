"""Add wheels to a static package index, and print its folder.

pip and uv install from DIR/simple/, or from a torch's own channel such as DIR/torch2.14.1.cu13/simple/, as a folder or
behind any web server. DIR/index.html has the commands. A file is never replaced, and two runs at once take turns.
"""

import argparse

from build_tools.commands._options import days, output_folder
from build_tools.shipping.index.update import update_index
from build_tools.support.errors import UsageError
from build_tools.support.files import expanded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=output_folder, metavar="DIR", help="the index, which need not exist yet")
    parser.add_argument("wheels", nargs="*", type=expanded, metavar="WHEEL")
    parser.add_argument(
        "--max-age",
        type=days,
        metavar="DAYS",
        help="remove the wheels that were added longer ago, but for the newest of each platform, torch and CUDA",
    )


def run(args: argparse.Namespace) -> None:
    if args.folder.suffix == ".whl" or not (args.wheels or (args.folder / "simple").is_dir()):
        raise UsageError(f"{args.folder} is not an index. Name the index's folder first, and then the wheels to add.")
    update_index(args.folder, args.wheels, args.max_age)
    print(args.folder / "simple")
