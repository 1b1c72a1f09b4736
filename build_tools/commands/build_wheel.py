"""Build the wheel from the pins, audit it, and print its path."""

import argparse
import resource
from dataclasses import asdict

from build_tools.commands._checkout import ROOT, checkout
from build_tools.commands._options import add_content_options, build_options, output_file, output_folder
from build_tools.making.wheel.build import build_wheel, deliver, start_build
from build_tools.support.files import to_json, write_text
from build_tools.support.timing import Timings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=output_folder, default=ROOT / "dist", metavar="DIR", help="where to put it (default: dist)"
    )
    add_content_options(parser)
    parser.add_argument("--container", action="store_true", help="build through cibuildwheel, on Docker or podman")
    parser.add_argument("--offline", action="store_true", help="use the cache alone, or list what it lacks")
    parser.add_argument("--release", action="store_true", help="refuse all but a clean, full clone at a release tag")
    parser.add_argument(
        "--sdist", action="store_true", help="also build the sdist, and print its path on a second line"
    )
    parser.add_argument(
        "--symbols", action="store_true", help="also pack the libraries' symbols, and print that path last"
    )
    parser.add_argument("--timings", type=output_file, metavar="FILE", help="write each phase's time there, as JSON")


def run(args: argparse.Namespace) -> None:
    timings = Timings()
    with timings.phase("inputs"):
        inputs = start_build(checkout(), build_options(args, offline=args.offline, release=args.release))
    cache = inputs.store.cache
    print(wheel := build_wheel(inputs, args.out, container=args.container, timings=timings))
    if args.sdist:
        from build_tools.making.wheel.sdist import build_sdist

        with cache.scratch() as scratch:
            print(deliver(build_sdist(checkout(), scratch, release=args.release), args.out, cache)[0])
    if args.symbols:
        from build_tools.making.wheel.symbols import build_symbols

        with cache.scratch() as scratch:
            print(deliver(build_symbols(inputs, wheel, scratch), args.out, cache)[0])
    if args.timings:
        peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        write_text(args.timings, to_json({"format_version": 1, **asdict(timings), "peak_memory": peak_memory}))
