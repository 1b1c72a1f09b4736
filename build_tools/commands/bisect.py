"""Find the first release of a dependency, or the first commit, under which a command fails.

Each is installed into a fresh environment, which comes first on the command's PATH. That is a copy of the environment
of --python, or is made from --requirements. With neither, it is the locked test environment with the built wheel in a
checkout of Pinion, and a copy of the active one elsewhere. Exit status 0 is good, 125 skips, and any other or a timeout
is bad. The last line of the output is the answer. An interrupted run resumes when it is started again.
"""

import shutil
import sys
import zipfile
from pathlib import Path

from packaging.utils import canonicalize_name

from build_tools.arguments.checkout import IN_PROJECT, ROOT, checkout, reports_option
from build_tools.arguments.content import Content
from build_tools.arguments.parser import argument, flag, option
from build_tools.arguments.values import existing_file, interpreter, reader, timeout_option, version
from build_tools.automation.bisecting import CommitsLock, Locked, OwnClone
from build_tools.fetch.index import list_releases
from build_tools.making.wheel.options import BuildOptions
from build_tools.making.wheel.release import has_own_tools
from build_tools.shipping.bisection.commits import Commits, commits_between
from build_tools.shipping.bisection.releases import Releases, candidates
from build_tools.shipping.bisection.surroundings import Surroundings
from build_tools.shipping.history import Clone, private_clone, repository_of
from build_tools.support.errors import IN_CHECKOUT, UsageError
from build_tools.support.isolation import DEFAULT_TIMEOUT

USAGE = """%(prog)s NAME --good VERSION --bad VERSION [options] -- COMMAND...
       %(prog)s --commits --good REV --bad REV [options] -- COMMAND..."""

_package = reader(lambda text: canonicalize_name(text, validate=True), "a package name. Give it alone, as in torch")


def run(
    *,
    name: str | None = argument("NAME", "a package on pip's configured indexes", required=False),
    command: list[str] = argument("COMMAND", "run without a shell, in the current folder", required=False, default=[]),
    commits: bool = flag("search the commits of this folder's repository"),
    good: str = option("VERSION", "a release or commit that passes", required=True),
    bad: str = option("VERSION", "a later one that fails", required=True),
    python: str | None = option(None, "an interpreter or a virtual environment, which is copied", interpreter),
    requirements: list[Path] = option(
        "FILE", "install these in place of copying any packages; may be repeated", existing_file, short="-r"
    ),
    wheel: Path | None = option("FILE", "also install this; in place of Pinion's own build", existing_file),
    timeout: float = timeout_option("each run of the command", DEFAULT_TIMEOUT),
    reports: Path = reports_option("bisect"),
    restart: bool = flag("forget the trials of an interrupted run"),
    content: Content,
    argv: list[str],
) -> None:
    if not commits:
        if not (name and command):
            raise UsageError("name a package or pass --commits, and end with -- COMMAND.")
        content.refuse("only --commits builds with options. For a release, build a wheel with them, and pass --wheel")
        name, ends = _package(name), (version(good), version(bad))
        releases = candidates(name, list_releases(name), *ends)
        surroundings = _own(python, requirements, wheel) or Locked.around(wheel)
        print(Releases(command, timeout, reports / name, releases, name, surroundings).bisect(restart=restart))
        return

    # argparse has taken the command's first word for NAME.
    words = argv[argv.index("--") + 1 :] if "--" in argv else []
    if words[:1] != [name] or len(command) >= len(words):
        raise UsageError("--commits takes no NAME, and ends with -- COMMAND.")
    if wheel:
        raise UsageError("--commits builds each commit's wheel. Leave out --wheel.")
    repository = repository_of(Path.cwd())
    history, own = commits_between(repository, good, bad), _own(python, requirements, None)
    variables = content.options(defaults=BuildOptions.for_this_machine(checkout())).variables() if IN_PROJECT else {}
    project = ROOT if IN_PROJECT and Path.cwd() == ROOT else repository
    with private_clone(project, OwnClone if has_own_tools(project) else Clone) as clone:
        if not (IN_PROJECT and clone.declares_libraries(history[-1])):
            content.refuse(f"{bad} has no [tool.pinion] here, and so is built by its own backend")
        surroundings = own or CommitsLock.at(clone)
        experiment = Commits(words, timeout, reports / "_commits", history, clone, surroundings, variables)
        print(experiment.bisect(restart=restart))


def _own(python: str | None, requirements: list[Path], wheel: Path | None) -> Surroundings | None:
    if IN_CHECKOUT and has_own_tools(ROOT) and not (python or requirements):
        return None
    if wheel and not zipfile.is_zipfile(wheel):
        raise UsageError(f"{wheel} is not a wheel. Download or build it again.")
    return Surroundings.of(python or shutil.which("python3") or sys.executable, requirements, wheel)
