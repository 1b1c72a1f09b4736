"""The entry points. `nox -s VERB -- OPTIONS` runs `python -m build_tools VERB OPTIONS` in the locked environment."""

import logging
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import nox

ROOT = Path(__file__).parent
sys.path.insert(0, str(ROOT))

from build_tools import commands  # noqa: E402
from build_tools.descriptions.locks import Locks  # noqa: E402
from build_tools.fetch.environments import locked_environment  # noqa: E402
from build_tools.support.console import reporting  # noqa: E402
from build_tools.support.errors import ToolError  # noqa: E402
from build_tools.support.files import explained_os_errors  # noqa: E402

nox.options.sessions = ["lint", "tests"]


def run_verb(session: nox.Session) -> None:
    logging.getLogger("build_tools").propagate = False  # Or nox would say each line again.
    try:
        with explained_os_errors(), reporting("nox", verbose="--verbose" in session.posargs):
            verb = start(session.name, session.posargs)
    except ToolError as error:
        print(f"error: {error}", file=sys.stderr)
        status = error.exit_status
    else:
        status = wait_for(verb)
    if status == 1:
        session.error(f"{session.name} failed")
    if status:  # nox itself knows only 0 and 1.
        sys.exit(status if status > 0 else 128 - status)


def start(verb: str, options: list[str]) -> "subprocess.Popen[bytes]":
    arguments = ["-m", "build_tools", verb, *options]
    if verb == "dist_tests" and "--current-env" in options:  # That is the caller's, and never the locked one.
        return subprocess.Popen(["python3", *arguments])
    offline = "--offline" in options or os.environ.get("ENGINE_OFFLINE") == "1"
    tools = locked_environment(Locks(ROOT), "tools", offline=offline)
    return subprocess.Popen([tools.python, *arguments], env=tools.variables())


def wait_for(verb: "subprocess.Popen[bytes]") -> int:
    """Unlike session.run, this passes SIGTERM on, and gives the verb time to reap its own children."""
    signal.signal(signal.SIGTERM, lambda *_: verb.terminate())
    try:
        return verb.wait()
    except KeyboardInterrupt:
        # A terminal sends Ctrl-C to the verb as well.
        with suppress(subprocess.TimeoutExpired):
            verb.wait(30)
        verb.terminate()
        verb.wait()
        raise


for name in sorted(commands.VERBS):

    def verb_session(session: nox.Session) -> None:
        run_verb(session)

    verb_session.__doc__ = commands.description(name)
    nox.session(name=name, venv_backend="none")(verb_session)
