"""Running a compiler through ccache: on the pruned file where that gives the same program, and otherwise as written."""

import hashlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from build_tools.making.extension.shim import turns
from build_tools.making.extension.shim.call import NVCC_VARIABLES, UNDER_NVCC, Call
from build_tools.making.extension.shim.files import KILLED, MARK, PRUNING_COMPILER, WAS_PRUNED, Order, shell_status
from build_tools.native.jobs import ran_out_of_memory

_WORKING_FOLDER = "/proc/self/cwd"
_CACHED = ", from the cache"
# With these a compiler keeps what is unused, reads the text anew, or writes other files than one object.
_NEEDS_ALL = re.compile(
    r"(?:^|[=, ])-(?:g(?:gdb)?3|gsplit-dwarf|-?save-temps|-?keep|-coverage|fprofile|ftest-coverage|fkeep-|fmodules"
    r"|fdirectives-only|fpreprocessed|f(?:input|exec)-charset|-?dryrun|x(?!c\+\+$|cu$)\w"
    r"|(?:[EPS]|CC?|MM?|fsyntax-only)$)"
)
# A failure of the machine says nothing about the file, and must not decide how it is compiled.
_MISHAP = re.compile(r"(?m)^(?! ).*(?:Terminated|due to signal 15|No space left|quota exceeded)")
_STOPPED = {128 + each for each in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM)}


@dataclass(frozen=True)
class CompilerResult:
    status: int  # as a shell gives it
    errors: str = ""  # all that was said on standard error
    route: str = ""

    @property
    def was_killed(self) -> bool:
        return self.status == 128 + signal.SIGKILL or (self.status != 0 and ran_out_of_memory(self.errors))


def execute(call: Call, words: Sequence[str]) -> CompilerResult:
    if not (call.compiles and call.output) or UNDER_NVCC in os.environ:
        return _execute(call, words)
    with turns.turn(call.workspace, call.output, call.settings.jobs):
        result, note = _execute(call, words), turns.file_for(call.workspace, " ".join(words), ".compiled")
        if _CACHED not in result.route and turns.is_a_scouts(call.workspace):
            note.touch()
        return replace(result, route=result.route.replace(_CACHED, ", ahead of its turn")) if note.exists() else result


def _execute(call: Call, words: Sequence[str]) -> CompilerResult:
    with tempfile.TemporaryDirectory(dir=call.workspace / "tmp") as name:
        folder = Path(name)
        variables = {name: value for name, value in os.environ.items() if name not in NVCC_VARIABLES}
        variables |= call.settings.variables | {"PWD": _WORKING_FOLDER, "TMPDIR": f"{call.root}/tmp"}
        variables |= {"CCACHE_STATSLOG": str(folder / "statistics")}
        variables |= {UNDER_NVCC: "1", "CCACHE_COMPILERTYPE": "nvcc"} if call.is_nvcc else {}
        if not _can_be_pruned(call, words):
            return _as_written(call, words, variables, "as written")
        result = _pruned(call, words, variables, folder)
        if result.status == 0 and MARK.encode() in Path(call.output).read_bytes():
            return _as_written(call, words, variables, "as written, since it calls a function that was pruned")
        if result.status not in (0, *_STOPPED) and not (result.was_killed or _MISHAP.search(result.errors)):
            return _as_written(call, words, variables, "as written, since it does not compile when pruned")
        return result


def sha256_of(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if Path(file).is_file() else ""


def _can_be_pruned(call: Call, words: Sequence[str]) -> bool:
    is_one_object = call.compiles and call.is_cxx and len(call.sources) == 1 and call.output.endswith(".o")
    if not (call.settings.shortcuts and is_one_object) or UNDER_NVCC in os.environ:
        return False
    language = words[words.index("-x") + 1] if "-x" in words[:-1] else Path(call.sources[0]).suffix[1:]
    is_known = language == "cu" if call.is_nvcc else language in ("c++", "cc", "cpp", "cxx")
    return is_known and not any(map(_NEEDS_ALL.search, words))


def _pruned(call: Call, words: Sequence[str], variables: Mapping[str, str], folder: Path) -> CompilerResult:
    """ccache knows the file by its pruned text, which is often the same for every Python.

    It learns that text only if the sources and all that is installed are new to it.
    """
    settings = call.settings
    Order(call.root, settings.programs[call.program], list(words), call.is_nvcc).write(folder)
    command = [f"{call.root}/{PRUNING_COMPILER}", *words, f"-DPINION_INSTALLED={settings.identity}{settings.pruner}"]
    ours = {Order.VARIABLE: str(folder), "CCACHE_COMPILERCHECK": f"string:pruned {call.program} {settings.compilers}"}
    result = _run(call, command, {"CCACHE_COMPILERTYPE": "gcc", **variables, **ours}, "")
    route = "pruned" if WAS_PRUNED in result.errors else "whole"
    return CompilerResult(result.status, result.errors.replace(WAS_PRUNED, ""), route + result.route)


def _as_written(call: Call, words: Sequence[str], variables: Mapping[str, str], route: str) -> CompilerResult:
    settings, root = call.settings, call.root
    command, check, temporary = [f"{root}/{settings.programs[call.program]}", *words], settings.identity, ""
    if call.is_nvcc:
        # ccache sees only one of nvcc's preprocessor passes.
        check += settings.headers + "".join(map(sha256_of, call.sources))
        if call.compiles and call.output:
            # nvcc's temporary files lie beside the object, and their names reach its symbols.
            name = command[place := command.index("-o") + 1].replace(str(call.workspace), "")
            command[place] = temporary = f"{root}/tmp/{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.o"
            check += name * settings.shortcuts  # A scout may come to two of one source in either order.
    result = _run(call, command, {**variables, "CCACHE_COMPILERCHECK": f"string:{check}"}, route)
    if temporary and result.status == 0:
        shutil.move(temporary, call.output)
    return result


def _run(call: Call, command: Sequence[str], variables: Mapping[str, str], route: str) -> CompilerResult:
    ccache = [call.settings.ccache] if call.settings.ccache and call.compiles and UNDER_NVCC not in os.environ else []
    (statistics := Path(variables["CCACHE_STATSLOG"])).write_bytes(b"")
    ended = subprocess.run([*ccache, *command], env=variables, stderr=subprocess.PIPE)
    # On a full disk, ccache loses what was said. Nor does it tell of a signal that ended the compiler.
    if ccache and ended.returncode > 0 and ended.returncode not in _STOPPED and not ended.stderr:
        ended = subprocess.run(command, env=variables, stderr=subprocess.PIPE)
    result = CompilerResult(shell_status(ended.returncode), os.fsdecode(ended.stderr))
    if result.was_killed:
        (call.workspace / KILLED).write_bytes(os.fsencode(next(iter(call.sources), call.output)))
    return replace(result, route=route + _CACHED * (b"_cache_hit" in statistics.read_bytes()))
