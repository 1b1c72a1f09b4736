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
from build_tools.support.errors import IN_CHECKOUT, ToolError, UsageError
from build_tools.support.files import explained_os_errors

_DISTRIBUTION = "pinion-build"
_PROGRAM = "python -m build_tools" if IN_CHECKOUT else _DISTRIBUTION
_OFFERED = commands.VERBS if IN_CHECKOUT else commands.STANDALONE


def parse(argv: Sequence[str]) -> dict[str, Any]:
    """The values of the options, and under "run" the function that takes them."""
    if (verb := argv[0] if argv else "") not in commands.VERBS:
        _overview().parse_args(argv[:1])  # which ends in the help, the version or an error
    if verb not in _OFFERED:
        raise UsageError(f"{verb} works on a checkout of Pinion. Run `.ci/nox -s {verb}` in one.")
    try:
        module = importlib.import_module(commands.VERBS[verb])  # alone, so it runs without the others' libraries
    except ModuleNotFoundError as error:
        cure = f"Install it, or use `nox -s {verb}`" if IN_CHECKOUT else f"Install {_DISTRIBUTION} again"
        raise ToolError(f"{verb} needs the module {error.name}, which {sys.executable} lacks. {cure}.") from None
    parser = Parser(prog=f"{_PROGRAM} {verb}", usage=getattr(module, "USAGE", None), description=module.__doc__)
    parser.declare(module.run)
    if verb in commands.BUILDING:
        parser.add_argument("--verbose", action="store_true", help="show the details that would go to a log")
    if hasattr(module, "ACTIONS"):
        actions = parser.add_subparsers(metavar="ACTION")
        for action in module.ACTIONS:
            actions.add_parser(action.__name__, help=action.__doc__).declare(action)
    return vars(parser.parse_args(argv[1:])) | {"argv": list(argv)}


def _overview() -> Parser:
    parser = Parser(prog=_PROGRAM, description=__doc__)
    if not IN_CHECKOUT:
        from importlib.metadata import metadata

        parser.description = (about := metadata(_DISTRIBUTION))["Summary"]
        parser.add_argument("--version", action="version", version=f"%(prog)s {about['Version']}")
    verbs = parser.add_subparsers(metavar="VERB", required=True)
    for verb in sorted(_OFFERED):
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


def main(argv: Sequence[str] | None = None) -> int:
    """Run one verb and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        with explained_os_errors():
            values = parse(argv)
            with reporting(argv[0], verbose=values.get("verbose", False)):
                return _run(values)
    except ToolError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


def entry_point() -> int:
    """As a process of its own."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path is printed as the bytes that it is, in any locale.
        sys.stdout.reconfigure(errors="surrogateescape")
    # A cancelled CI job then cleans up its children and containers, as after Ctrl-C.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    return main()


if __name__ == "__main__":
    sys.exit(entry_point())
