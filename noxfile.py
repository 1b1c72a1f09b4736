"""The entry points. `nox -s VERB -- OPTIONS` runs `python -m build_tools VERB OPTIONS` in the locked environment."""

import ast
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

from build_tools.environments import locked_environment  # noqa: E402
from build_tools.errors import ToolError  # noqa: E402
from build_tools.files import explained_os_errors  # noqa: E402

nox.options.sessions = ["lint", "tests"]


def run_verb(session: nox.Session) -> None:
    logging.getLogger("build_tools").setLevel(logging.INFO)
    try:
        with explained_os_errors():
            offline = "--offline" in session.posargs or os.environ.get("ENGINE_OFFLINE") == "1"
            tools = locked_environment("tools", offline=offline)
    except ToolError as error:
        print(f"error: {error}", file=sys.stderr)
        status = error.exit_status
    else:
        command = [str(tools.python), "-m", "build_tools", session.name, *session.posargs]
        status = wait_for(subprocess.Popen(command, env=tools.variables()))
    if status == 1:
        session.error(f"{session.name} failed")
    if status:  # nox itself knows only 0 and 1.
        sys.exit(status if status > 0 else 128 - status)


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


for module in sorted((ROOT / "build_tools" / "commands").glob("[!_]*.py")):

    def verb_session(session: nox.Session) -> None:
        run_verb(session)

    verb_session.__doc__ = ast.get_docstring(ast.parse(module.read_bytes()))
    nox.session(name=module.stem, venv_backend="none")(verb_session)
