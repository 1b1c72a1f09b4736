"""Running a program for its output."""

import ctypes
import shlex
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

from build_tools.support.disk import raise_if_said_full
from build_tools.support.errors import ToolError

_LINES_SHOWN = 40
_PR_SET_PDEATHSIG = 1
_prctl = getattr(ctypes.CDLL(None), "prctl", None)  # Only Linux has it.


def end_with_parent() -> None:
    """A `preexec_fn` that has the child stopped even if this process is killed outright."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def run(
    command: Sequence[str | Path],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: str = "",
    cure: str = "",
    success: tuple[int, ...] = (0,),
) -> str:
    """Return the command's standard output, or raise with the end of what it said."""
    words = [str(word) for word in command]
    try:
        result = subprocess.run(
            words,
            cwd=cwd,
            env=env,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            preexec_fn=end_with_parent,
        )
    except OSError as error:
        raise ToolError(f"cannot run {words[0]}: {error.strerror}. {cure}".strip()) from None
    if result.returncode not in success:
        raise _failure(words, result.returncode, result.stdout + result.stderr, cure, cwd)
    return result.stdout


def run_watched(
    command: Sequence[str | Path],
    watch: Callable[[str], None],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    cure: str = "",
) -> str:
    """Like `run`, for a long command: `watch` gets each line of either stream as it is written."""
    words, lines = [str(word) for word in command], []
    with subprocess.Popen(
        words, cwd=cwd, env=env, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, preexec_fn=end_with_parent
    ) as process:
        try:
            for line in process.stdout or ():
                lines.append(line.decode(errors="replace"))
                watch(lines[-1])
        except BaseException:
            process.terminate()  # which lets it stop its own children
            raise
    if process.returncode:
        raise _failure(words, process.returncode, "".join(lines), cure, cwd)
    return "".join(lines)


def _failure(words: Sequence[str], status: int, output: str, cure: str, cwd: Path | None) -> ToolError:
    raise_if_said_full(output, cwd)
    said = "\n".join(output.splitlines()[-_LINES_SHOWN:])
    name = shlex.join([Path(words[0]).name, *words[1:3]])
    return ToolError(f"`{name}` ended with status {status}:\n{said}\n{cure}".strip())
