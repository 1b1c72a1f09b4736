"""`python setup.py bdist_wheel` and `sdist`, for scripts that still say so. pip calls the same backend by itself."""

import argparse
import os
from pathlib import Path

if __name__ == "__main__":
    from build_tools import backend

    parser = argparse.ArgumentParser(description=__doc__, epilog="To install, use `pip install .`")
    parser.add_argument("commands", nargs="+", choices=["bdist_wheel", "sdist"])
    parser.add_argument("-d", "--dist-dir", type=Path, default=Path(__file__).parent / "dist")
    args = parser.parse_args()
    out = args.dist_dir.absolute()
    os.chdir(Path(__file__).absolute().parent)
    for command in args.commands:
        print(out / (backend.build_sdist if command == "sdist" else backend.build_wheel)(str(out)))
