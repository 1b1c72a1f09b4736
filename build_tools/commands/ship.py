"""Hand the wheels of a green build of main to the site's upload command.

The pipeline runs this. The command is the shell text in CI_INDEX_UPLOAD, and gets the wheels as "$@".
"""

import argparse

from build_tools.automation.ci.index_upload import upload_to_index
from build_tools.commands._options import wheel_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("wheels", nargs="+", type=wheel_file, metavar="WHEEL")


def run(args: argparse.Namespace) -> None:
    upload_to_index(args.wheels)
