"""Find the first release of a dependency, or the first commit, under which a command fails.

Each is installed into a fresh environment, which comes first on the command's PATH. That is a copy of the environment
of --python, or is made from --requirements. With neither, it is the locked test environment with the built wheel in a
checkout of Pinion, and a copy of the active one elsewhere. Exit status 0 is good, 125 skips, and any other or a timeout
is bad. The last line of the output is the answer. An interrupted run resumes when it is started again.
"""

import argparse
import shutil
import sys
import zipfile
from pathlib import Path

from packaging.utils import InvalidName, canonicalize_name

from build_tools.automation.bisecting import Locked
from build_tools.commands._checkout import IN_CHECKOUT, IN_PROJECT, ROOT, checkout
from build_tools.commands._options import (
    add_content_options,
    add_reports_option,
    add_timeout_option,
    build_options,
    chosen_wheel,
    given_content_options,
    interpreter,
    version,
    wheel_file,
)
from build_tools.fetch.index import list_releases
from build_tools.making.wheel.options import BuildOptions
from build_tools.making.wheel.release import has_own_tools
from build_tools.shipping.bisection.commits import Commits, commits_between
from build_tools.shipping.bisection.releases import Releases, candidates
from build_tools.shipping.bisection.surroundings import Surroundings
from build_tools.shipping.history import private_clone, repository_of
from build_tools.support.errors import UsageError
from build_tools.support.files import expanded
from build_tools.support.isolation import DEFAULT_TIMEOUT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s NAME --good VERSION --bad VERSION [options] -- COMMAND...\n"
        "       %(prog)s --commits --good REV --bad REV [options] -- COMMAND..."
    )
    parser.add_argument("name", metavar="NAME", help="a package on pip's configured indexes").required = False
    parser.add_argument("--commits", action="store_true", help="search the commits of this folder's repository")
    parser.add_argument("--good", required=True, metavar="VERSION", help="a release or commit that passes")
    parser.add_argument("--bad", required=True, metavar="VERSION", help="a later one that fails")
    parser.add_argument("--python", type=interpreter, help="an interpreter or a virtual environment, which is copied")
    parser.add_argument(
        *("-r", "--requirements"),
        type=_file,
        action="append",
        default=[],
        metavar="FILE",
        help="install these in place of copying any packages; may be repeated",
    )
    parser.add_argument("--wheel", type=_file, metavar="FILE", help="also install this; in place of Pinion's own build")
    add_timeout_option(parser, "each run of the command", DEFAULT_TIMEOUT)
    add_reports_option(parser, "bisect")
    parser.add_argument("--restart", action="store_true", help="forget the trials of an interrupted run")
    if IN_PROJECT:
        add_content_options(parser, cross=False)
    help_ = "run without a shell, in the current folder"
    parser.add_argument("command", nargs="+", metavar="COMMAND", help=help_).required = False


def run(args: argparse.Namespace) -> None:
    print(_first_commit(args) if args.commits else _first_release(args))


def _first_release(args: argparse.Namespace) -> str:
    if not args.command:
        args.refuse("name a package or pass --commits, and end with -- COMMAND")
    if IN_PROJECT and (given := given_content_options(args)):
        args.refuse(f"{given[0]} goes with --commits. Build a wheel with it, and pass that as --wheel")
    try:
        name, good, bad = _project_name(args.name), version(args.good), version(args.bad)
        own = _own(args)
        given_wheel = wheel_file(str(args.wheel)) if args.wheel and not own else None
    except argparse.ArgumentTypeError as error:
        args.refuse(str(error))
    releases = candidates(name, list_releases(name), good, bad)
    surroundings = own or Locked.of_project(checkout(), chosen_wheel(given_wheel))
    experiment = Releases(args.command, args.timeout, args.reports / name, releases, name, surroundings)
    return experiment.bisect(restart=args.restart)


def _first_commit(args: argparse.Namespace) -> str:
    # argparse has taken the command's first word for NAME.
    command = args.argv[args.argv.index("--") + 1 :] if "--" in args.argv else []
    if command[:1] != [args.name] or len(args.command or ()) >= len(command):
        args.refuse("--commits takes no NAME, and ends with -- COMMAND")
    if args.wheel:
        args.refuse("--commits builds each commit's wheel. Leave out --wheel")
    repository = repository_of(Path.cwd())
    commits = commits_between(repository, args.good, args.bad)
    own = _own(args)
    options = build_options(args, defaults=BuildOptions.for_this_machine(checkout())) if IN_PROJECT else None
    variables = options.variables() if options else {}
    with private_clone(Path.cwd() if IN_PROJECT and Path.cwd() == ROOT else repository) as clone:
        if options and (given := given_content_options(args)) and not clone.declares_libraries(commits[-1]):
            args.refuse(f"{given[0]} is for a project with [tool.pinion], and {args.bad} is built by its own backend")
        experiment = Commits(command, args.timeout, args.reports / "_commits", commits, clone, own, variables)
        return experiment.bisect(restart=args.restart)


def _own(args: argparse.Namespace) -> Surroundings | None:
    if IN_CHECKOUT and has_own_tools(ROOT) and not (args.python or args.requirements):
        return None
    if args.wheel and not zipfile.is_zipfile(args.wheel):
        raise UsageError(f"{args.wheel} is not a wheel. Download or build it again.")
    return Surroundings.of(args.python or shutil.which("python3") or sys.executable, args.requirements, args.wheel)


def _file(text: str) -> Path:
    if not (path := expanded(text)).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return path


def _project_name(text: str) -> str:
    try:
        return canonicalize_name(text, validate=True)
    except InvalidName:
        raise argparse.ArgumentTypeError(f"{text!r} is not a package name. Give the name alone, as in torch") from None
