"""Build the wheel from the pins, audit it, and print its path."""

import argparse
import resource
from dataclasses import asdict

from build_tools.cache import Cache
from build_tools.files import ROOT, to_json, write_text
from build_tools.paths import output_file, output_folder
from build_tools.timing import Timings
from build_tools.wheel.build import build_wheel, deliver
from build_tools.wheel.options import NCCL_MODES, BuildOptions


def add_content_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nccl", choices=NCCL_MODES, help="the NCCL to bundle (default: ENGINE_NCCL, or full)")
    parser.add_argument(
        "--cuda-archs",
        metavar="LIST",
        help='GPU architectures such as "8.0 9.0", or none (default: TORCH_CUDA_ARCH_LIST, or those in pyproject.toml)',
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=output_folder, default=ROOT / "dist", metavar="DIR", help="where to put it (default: dist)"
    )
    add_content_arguments(parser)
    parser.add_argument("--container", action="store_true", help="build through cibuildwheel, on Docker or podman")
    parser.add_argument("--offline", action="store_true", help="use the cache alone, or list what it lacks")
    parser.add_argument("--release", action="store_true", help="refuse all but a clean, full clone at a vX.Y.Z tag")
    parser.add_argument(
        "--sdist", action="store_true", help="also build the sdist, and print its path on a second line"
    )
    parser.add_argument("--timings", type=output_file, metavar="FILE", help="write each phase's time there, as JSON")


def run(args: argparse.Namespace) -> int:
    options = BuildOptions.resolve(args.nccl, args.cuda_archs, offline=args.offline, release=args.release)
    timings = Timings()
    print(build_wheel(options, args.out, container=args.container, timings=timings))
    if args.sdist:
        from build_tools.wheel.sdist import build_sdist

        cache = Cache.from_environment()
        with cache.scratch() as scratch:
            print(deliver(build_sdist(scratch), args.out, cache)[0])
    if args.timings:
        peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        write_text(args.timings, to_json({"format_version": 1, **asdict(timings), "peak_memory": peak_memory}))
    return 0
