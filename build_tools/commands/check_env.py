"""Say which installed torch extensions cannot load in an environment, or were built for another torch, and the cure.

It reads their files, and runs none of them. It exits 1 if any is broken.
"""

import shlex

from build_tools.arguments.parser import argument, flag
from build_tools.arguments.values import interpreter
from build_tools.audit.report import printable
from build_tools.commands._extension import program
from build_tools.making.host import describe_host
from build_tools.shipping.environment.check import Checker, Verdict
from build_tools.shipping.environment.cure import Cure, cure_for
from build_tools.support.files import to_json


def run(
    python: str = argument("PYTHON", "an interpreter, or an environment's folder", interpreter),
    json: bool = flag("print the result as JSON"),
) -> int:
    checker = Checker(describe_host(python))
    python, torch = str(checker.host.python), checker.installed.torch
    lines, entries, broken = [f"{python} has {torch or 'no torch'}."], [], 0
    for verdict in checker.extensions():
        cure = _cure(verdict, checker)
        command = shlex.join([*program(), "install", *cure.arguments, "--into", python]) if cure.arguments else None
        notes = [*verdict.notes, *verdict.doubts]
        broken += bool(verdict.problems)
        lines.append(f"{verdict.name} {verdict.version}: {'BROKEN' if verdict.problems else 'ok'}")
        lines += (f"  {line}" for line in (*verdict.problems, *notes, command or cure.advice) if line)
        entries.append(
            {"name": verdict.name, "version": verdict.version, "passed": not verdict.problems}
            | {"problems": verdict.problems, "notes": notes, "command": command, "advice": cure.advice or None}
        )
    if json:
        about = {"format_version": 1, "python": python, "torch": torch and torch.version, "passed": not broken}
        print(to_json(about | {"extensions": entries}), end="")
    else:
        print(*map(printable, lines), f"{broken} of {len(entries)} extensions are broken.", sep="\n")
    return int(broken > 0)


def _cure(verdict: Verdict, checker: Checker) -> Cure:
    if not verdict.needs_other_build:
        return Cure()
    return cure_for(checker.installed.packages[verdict.name]) if checker.installed.torch else Cure([], "Install torch.")
