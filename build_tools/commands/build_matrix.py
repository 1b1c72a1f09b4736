"""Build every package of a wheels.toml for every torch and Python, and try each wheel beside its own torch.

The inputs are locked in wheels.lock. A second run does only what is missing. It runs the projects' own code.
"""

import os
import re
from pathlib import Path

from build_tools.arguments.parser import argument, flag, option
from build_tools.arguments.values import BadValueError, output_folder
from build_tools.making.matrix import report
from build_tools.making.matrix.build import build_matrix
from build_tools.support.errors import UsageError


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)) or not 1 <= int(match[1]) <= int(match[2]):
        raise BadValueError(f"{text!r} is not I/N with I from 1 to N, such as 1/4")
    return int(match[1]), int(match[2])


def run(
    file: Path = argument("FILE", "default: wheels.toml", nargs="?", default="wheels.toml"),
    out: Path = option("DIR", "for wheels, logs and JUnit (default: dist)", output_folder, default="dist"),
    locked: bool = flag("fail unless the lock fits the file and this tool, and never change it"),
    shard: tuple[int, int] | None = option("I/N", "part I of N, from 1 (default: Buildkite's parallel job)", _shard),
    json: bool = flag("print JSON in place of the table", one_of="ending"),
    lock_only: bool = flag("write the lock, or check it, and build nothing", one_of="ending"),
) -> int:
    if file.suffix == ".lock":
        raise UsageError(f"{file} is a lock. Name the .toml file beside it.")
    index, count = shard or _parallel_job()
    outcomes = build_matrix(file, out, locked=locked, part=(index, count), lock_only=lock_only)
    if lock_only:
        print(file.with_suffix(".lock"))
        return 0
    report.save_junit(outcomes, Path(out, "junit.xml" if count == 1 else f"junit-{index}-of-{count}.xml"))
    if json:
        print(report.as_json(outcomes), end="")
    else:
        report.print_outcomes(outcomes)
    return int(any(each.error for each in outcomes))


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
