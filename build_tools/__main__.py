"""Build, prove and ship wheels."""

import argparse
import importlib
import io
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from build_tools import commands
from build_tools.commands._parser import Parser
from build_tools.support.console import reporting
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import explained_os_errors

_DISTRIBUTION = "pinion-build"


def _parser(argv: Sequence[str], is_standalone: bool) -> argparse.ArgumentParser:
    verbs = [module.name for module in pkgutil.iter_modules(commands.__path__) if not module.name.startswith("_")]
    if is_standalone:
        from importlib.metadata import metadata

        if argv and argv[0] in verbs and argv[0] not in commands.STANDALONE:
            raise UsageError(f"{argv[0]} works on a checkout of Pinion. Run `.ci/nox -s {argv[0]}` in one.")
        about, verbs = metadata(_DISTRIBUTION), list(commands.STANDALONE)
        parser = Parser(prog=_DISTRIBUTION, description=about["Summary"])
        parser.add_argument("--version", action="version", version=f"%(prog)s {about['Version']}")
    else:
        parser = Parser(prog="python -m build_tools", description=__doc__)
    subparsers = parser.add_subparsers(metavar="VERB", required=True)
    # Only the chosen verb is imported, so it runs without the libraries of the others.
    for verb in [argv[0]] if argv and argv[0] in verbs else verbs:
        try:
            module = importlib.import_module(f"{commands.__name__}.{verb}")
        except ModuleNotFoundError as error:
            cure = f"needs the module {error.name}, which {sys.executable} lacks. Install it, or use `nox -s {verb}`."
            if argv and argv[0] == verb:
                raise ToolError(f"{verb} {cure}") from None
            subparsers.add_parser(verb, help=cure)
            continue
        description = module.__doc__ or ""
        subparser = subparsers.add_parser(verb, help=description.partition("\n")[0], description=description)
        module.add_arguments(subparser)
        if verb in commands.BUILDING:
            subparser.add_argument("--verbose", action="store_true", help="show the details that would go to a log")
        subparser.set_defaults(run=module.run, refuse=subparser.error, argv=list(argv))
    return parser


def _run(args: argparse.Namespace) -> int:
    try:
        status: int = args.run(args) or 0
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
            args, unknown = _parser(argv, is_standalone).parse_known_args(argv)
            if unknown:  # Left to argparse, this would show the usage of the whole program, and not the verb's.
                args.refuse(f"unrecognized arguments: {' '.join(unknown)}. --help describes those that it takes")
            with reporting(argv[0], verbose=getattr(args, "verbose", False)):
                return _run(args)
    except ToolError as error:
        print(f"error: {commands.without_nox(str(error)) if is_standalone else error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


def standalone() -> int:
    """The command `pinion-build`."""
    _prepare_process()
    return main(is_standalone=True)


def _prepare_process() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path is printed as the bytes that it is, in any locale.
        sys.stdout.reconfigure(errors="surrogateescape")
    # A cancelled CI job then cleans up its children and containers, as after Ctrl-C.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


if __name__ == "__main__":
    _prepare_process()
    sys.exit(main())
