"""Running a program for its output."""

import ctypes
import shlex
import signal
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen

from build_tools.support.disk import raise_if_said_full
from build_tools.support.errors import ToolError

_LINES_SHOWN = 40
_PR_SET_PDEATHSIG = 1
_prctl = getattr(ctypes.CDLL(None), "prctl", None)  # Only Linux has it.
# The child is stopped even if this process is killed outright.
_end_with_parent = _prctl and partial(_prctl, _PR_SET_PDEATHSIG, signal.SIGTERM)
_start = partial(Popen, stdout=PIPE, encoding="utf-8", errors="replace", preexec_fn=_end_with_parent)


def run(
    command: Sequence[str | Path],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: str = "",
    cure: str = "",
    success: tuple[int, ...] = (0,),
    watch: Callable[[str], None] | None = None,
) -> str:
    """Return the command's standard output, or raise with the end of what it said.

    For a long command that reads no input, `watch` instead gets each line of either stream as it is written.
    """
    words, watched = [str(word) for word in command], []
    try:
        process = _start(words, cwd=cwd, env=env, stdin=DEVNULL if watch else PIPE, stderr=STDOUT if watch else PIPE)
    except OSError as error:
        raise ToolError(f"cannot run {words[0]}: {error.strerror}. {cure}".strip()) from None
    with process:
        try:
            while watch and process.stdout and (line := process.stdout.readline()):
                watched.append(line)
                watch(line.rstrip())
            output, errors = process.communicate(stdin)
        finally:
            process.terminate()  # After an interrupt, this lets it stop its own children.
    if process.returncode in success:
        return str(output)
    raise_if_said_full(said := "".join([*watched, output, errors or ""]), cwd)
    name, ending = shlex.join([Path(words[0]).name, *words[1:3]]), "\n".join(said.splitlines()[-_LINES_SHOWN:])
    raise ToolError(f"`{name}` ended with status {process.returncode}:\n{ending}\n{cure}".strip())
