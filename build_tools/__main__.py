"""Build, prove and ship wheels."""

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from build_tools import commands
from build_tools.arguments.parser import Parser, call
from build_tools.support.console import reporting
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import explained_os_errors

_DISTRIBUTION = "pinion-build"


def parse(argv: Sequence[str], is_standalone: bool = False) -> dict[str, Any]:
    """The values of the options, and under "run" the function that takes them."""
    program, verb = _DISTRIBUTION if is_standalone else "python -m build_tools", argv[0] if argv else ""
    if verb not in commands.VERBS:
        _overview(program, is_standalone).parse_args(argv[:1])  # which ends in the help, the version or an error
    if is_standalone and verb not in commands.STANDALONE:
        raise UsageError(f"{verb} works on a checkout of Pinion. Run `.ci/nox -s {verb}` in one.")
    try:
        module = importlib.import_module(commands.VERBS[verb])  # alone, so it runs without the others' libraries
    except ModuleNotFoundError as error:
        lack = f"{verb} needs the module {error.name}, which {sys.executable} lacks"
        raise ToolError(f"{lack}. Install it, or use `nox -s {verb}`.") from None
    parser = Parser(prog=f"{program} {verb}", usage=getattr(module, "USAGE", None), description=module.__doc__)
    parser.declare(module.run)
    if verb in commands.BUILDING:
        parser.add_argument("--verbose", action="store_true", help="show the details that would go to a log")
    if hasattr(module, "ACTIONS"):
        actions = parser.add_subparsers(metavar="ACTION")
        for action in module.ACTIONS:
            actions.add_parser(action.__name__, help=action.__doc__).declare(action)
    return vars(parser.parse_args(argv[1:])) | {"argv": list(argv)}


def _overview(program: str, is_standalone: bool) -> Parser:
    parser = Parser(prog=program, description=__doc__)
    if is_standalone:
        from importlib.metadata import metadata

        parser.description = (about := metadata(_DISTRIBUTION))["Summary"]
        parser.add_argument("--version", action="version", version=f"%(prog)s {about['Version']}")
    verbs = parser.add_subparsers(metavar="VERB", required=True)
    for verb in sorted(commands.STANDALONE if is_standalone else commands.VERBS):
        verbs.add_parser(verb, help=commands.description(verb).partition("\n")[0])
    return parser


def _run(values: dict[str, Any]) -> int:
    try:
        status: int = call(values["run"], values) or 0
        sys.stdout.flush()
    except OSError as error:
        try:
            sys.stdout.flush()
        except OSError:  # Python would complain again when it flushes at exit.
            error.filename = error.filename or str(Path("/proc/self/fd/1").resolve())
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise
        return 128 + signal.SIGPIPE  # The reader has gone, as with `| head`.
    return status


def main(argv: Sequence[str] | None = None, *, is_standalone: bool = False) -> int:
    """Run one verb and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        with explained_os_errors():
            values = parse(argv, is_standalone)
            with reporting(argv[0], verbose=values.get("verbose", False)):
                return _run(values)
    except ToolError as error:
        print(f"error: {commands.without_nox(str(error)) if is_standalone else error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


def entry_point(is_standalone: bool = True) -> int:
    """As a process of its own, which by default is the command `pinion-build`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path is printed as the bytes that it is, in any locale.
        sys.stdout.reconfigure(errors="surrogateescape")
    # A cancelled CI job then cleans up its children and containers, as after Ctrl-C.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    return main(is_standalone=is_standalone)


if __name__ == "__main__":
    sys.exit(entry_point(is_standalone=False))
