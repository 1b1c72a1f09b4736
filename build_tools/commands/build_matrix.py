"""Build every package of a wheels.toml for every torch and Python, and try each wheel beside its own torch.

The inputs are locked in wheels.lock. A second run does only what is missing. It runs the projects' own code.
"""

import argparse
import os
import re
from pathlib import Path

from build_tools.commands._options import output_folder
from build_tools.making.matrix import report
from build_tools.making.matrix.build import build_matrix
from build_tools.support.errors import UsageError
from build_tools.support.files import expanded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", nargs="?", type=expanded, default="wheels.toml", metavar="FILE", help="default: wheels.toml")
    add("--out", type=output_folder, default="dist", metavar="DIR", help="for wheels, logs and JUnit (default: dist)")
    add("--locked", action="store_true", help="fail unless the lock fits the file and this tool, and never change it")
    add("--shard", type=_shard, metavar="I/N", help="only part I of N, from 1 (default: Buildkite's parallel job)")
    ending = parser.add_mutually_exclusive_group()
    ending.add_argument("--json", action="store_true", help="print JSON in place of the table")
    ending.add_argument("--lock-only", action="store_true", help="write the lock, or check it, and build nothing")


def run(args: argparse.Namespace) -> int:
    if args.file.suffix == ".lock":
        raise UsageError(f"{args.file} is a lock. Name the .toml file beside it.")
    index, count = args.shard or _parallel_job()
    outcomes = build_matrix(args.file, args.out, locked=args.locked, part=(index, count), lock_only=args.lock_only)
    if args.lock_only:
        print(args.file.with_suffix(".lock"))
        return 0
    report.save_junit(outcomes, Path(args.out, "junit.xml" if count == 1 else f"junit-{index}-of-{count}.xml"))
    if args.json:
        print(report.as_json(outcomes), end="")
    else:
        report.print_outcomes(outcomes)
    return int(any(each.error for each in outcomes))


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)) or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, such as 1/4")
    return int(match[1]), int(match[2])


def _parallel_job() -> tuple[int, int]:
    """Buildkite counts from 0."""
    job, count = (os.environ.get(f"BUILDKITE_PARALLEL_JOB{name}", "") for name in ("", "_COUNT"))
    if not (job or count):
        return 1, 1
    if not (job.isdecimal() and count.isdecimal() and int(job) < int(count)):
        raise UsageError(
            f"BUILDKITE_PARALLEL_JOB is {job!r}, and its _COUNT is {count!r}. Unset them, or give --shard."
        )
    return int(job) + 1, int(count)
