"""One call of a compiler: `_command` decides its words, and `execute` runs them.

A compiler sees every path as relative to its own folder, so that the build's place reaches neither its output nor
ccache's keys.
"""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from build_tools.making.extension.shim import corrections
from build_tools.making.extension.shim.call import NVCC_VARIABLES, UNDER_NVCC, Call
from build_tools.making.extension.shim.corrections import CURES, OWN_GPUS, OWN_STANDARD, CompilerCure
from build_tools.making.extension.shim.execution import CompilerResult, execute, sha256_of
from build_tools.making.extension.shim.files import SOURCE, TRIAL, Compilation, Request, ShimSettings, read_journal
from build_tools.making.extension.shim.gpus import with_gpus
from build_tools.making.extension.shim.words import normalised, relative, sources, without_search_paths

# The headers that hide C++20's lerp lie here, and CMake sets this for all that it starts.
NO_LERP, CMAKE_VARIABLE = "no-lerp", "PINION_IN_CMAKE"

_ERRORS_KEPT = 20_000  # characters


@dataclass
class CompilerCommand:
    words: list[str]
    gpus: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)

    def change(self, words: list[str], description: str) -> None:
        self.changes += [description] * bool(description and words != self.words)
        self.words = words


def main(workspace: str, program: str, *given: str) -> int:
    settings, words = ShimSettings.read(Path(workspace)), list(normalised(given, program == "nvcc"))
    output = words[words.index("-o") + 1] if "-o" in words[:-1] else ""
    call = Call(Path(workspace), settings, program, words, sources(words), output)
    if program == "nvcc" and words in (["--version"], ["-V"]) and CMAKE_VARIABLE not in os.environ:
        return _show_version(call)
    if (call.workspace / TRIAL).exists() and call.compiles and call.is_the_projects and call.output:
        return _pretend(call)
    command = _command(call, [])
    result = execute(call, command.words)
    if call.is_cxx and call.is_the_projects and not call.is_a_question:
        command, result = _cured(call, command, result)
    sys.stderr.buffer.write(os.fsencode(result.errors))
    if call.compiles and call.output and call.is_the_projects and not result.status and UNDER_NVCC not in os.environ:
        print(f"Compiled {os.path.relpath(call.sources[0], call.workspace / SOURCE)}: {result.route}")
    if not call.is_a_question and not (UNDER_NVCC in os.environ and call.sources):
        _note(call, command, result)
    return result.status


def _cured(call: Call, command: CompilerCommand, result: CompilerResult) -> tuple[CompilerCommand, CompilerResult]:
    """A cure stays if the file then compiles, or if it mends some of the errors."""
    cures: list[CompilerCure] = []
    for cure in (*CURES, OWN_GPUS, OWN_STANDARD):
        if not 0 < result.status < 128 or not re.search(cure.sign, result.errors):
            continue
        if (other := _command(call, [*cures, cure])).words != command.words:
            new = execute(call, other.words)
            if new.status == 0 or (cure in CURES and _error_lines(result.errors) - _error_lines(new.errors)):
                command, result, cures = other, new, [*cures, cure]
    return command, result


def _error_lines(errors: str) -> set[str]:
    return set(re.findall(r".*: (?:fatal )?error\b.*", errors))


def _command(call: Call, cures: Sequence[CompilerCure]) -> CompilerCommand:
    settings, root = call.settings, call.root
    command = CompilerCommand(call.words if UNDER_NVCC in os.environ and call.sources else _with_user_flags(call))
    command.change(
        corrections.for_any_processor(command.words), "Compiled for any processor, in place of -march=native"
    )
    if call.is_cxx and UNDER_NVCC not in os.environ:
        _correct_cxx(call, command, cures)
    if call.is_nvcc and (call.sources or call.output):
        _correct_nvcc(call, command, cures)
    if call.links and not call.is_nvcc:
        command.words = [f"-L{root}/runtime", *command.words, *settings.link_flags]
    if not call.is_a_question:
        places = {str(call.workspace): root} | {real: f"{root}/{link}" for real, link in settings.links.items()}
        if Path.cwd().is_relative_to(call.workspace / "tmp"):  # A backend's folder there has a random name.
            places[str(Path.cwd())] = "."
        command.change(without_search_paths(command.words), "Left out search paths that lead outside the installation")
        command.words = relative(command.words, places)
    if call.is_nvcc:
        command.words += _nvcc_flags(call, next(iter(sources(command.words)), None))
    elif call.sources or call.output:
        command.words += settings.host_flags
    return command


def _with_user_flags(call: Call) -> list[str]:
    """Backends pass on some of these variables and not others. Said again, a flag wins over the project's."""
    flags, words = call.settings.user_flags, call.words
    # nvcc would read these itself, and so get past the corrections.
    flags = flags | {name: shlex.split(os.environ[name]) for name in NVCC_VARIABLES if name in os.environ}
    if call.is_nvcc:
        names = ["CUDAFLAGS", "CPPFLAGS", *NVCC_VARIABLES] if call.sources or call.output else []
    else:
        language = "CXXFLAGS" if call.is_cxx and "CXXFLAGS" in flags else "CFLAGS"
        names = ["CPPFLAGS", language] * bool(call.sources) + ["LDFLAGS"] * call.links
    for name in names:
        wanted = list(normalised(flags.get(name, []), call.is_nvcc))
        if call.is_nvcc and name == "CPPFLAGS":
            wanted = [word for word in wanted if re.fullmatch(r"-[DUI].+", word)]
        elif call.is_cxx and name == "CFLAGS":
            wanted = [word for word in wanted if "++" in word or not word.startswith("-std=")]
        if any(words[start : start + len(wanted)] == wanted for start in range(len(words))):
            wanted = [] if call.is_nvcc else [word for word in wanted if re.fullmatch(r"-(O|g|f|m|std=|[DU].).*", word)]
        words = [*wanted, *words] if name == "NVCC_PREPEND_FLAGS" else [*words, *wanted]
    return words


def _correct_cxx(call: Call, command: CompilerCommand, cures: Sequence[CompilerCure]) -> None:
    settings = call.settings
    command.change(
        corrections.with_abi(command.words, settings.abi), f"Used torch's _GLIBCXX_USE_CXX11_ABI={settings.abi}"
    )
    if OWN_STANDARD not in cures and any("/torch/include" in word for word in command.words):
        raised = corrections.with_standard(command.words, settings.standard)
        command.change(raised, f"Raised the C++ standard to C++{settings.standard}, which this torch needs")
    if settings.has_own_lerp and corrections.standard_of(command.words) >= 20:
        hidden = ["-isystem", f"{call.root}/{NO_LERP}", *command.words]
        command.change(hidden, "Hid the lerp of C++20, since the project has its own")
    for cure in cures:
        command.change(cure.applied(command.words, call.is_nvcc), cure.change)


def _correct_nvcc(call: Call, command: CompilerCommand, cures: Sequence[CompilerCure]) -> None:
    inputs = set() if call.sources else {str(Path(word).resolve()) for word in command.words if word.endswith(".o")}
    linked = [
        gpu for each in (read_journal(call.workspace) if inputs else ()) if each.output in inputs for gpu in each.gpus
    ]
    words, command.gpus, change = with_gpus(command.words, call.settings.gpus, OWN_GPUS in cures, linked)
    command.words = [word for word in words if not re.fullmatch(r"-ccbin=.*|-t=.*|-t\d+", word)]
    command.changes += [change] * bool(change and call.sources)


def _nvcc_flags(call: Call, source: str | None) -> list[str]:
    settings = call.settings
    # What nvcc links, or tells CMake to link with, must pass through the shim too.
    host = "bin/g++" if call.links or call.is_a_question else settings.programs["g++"]
    flags = ["-ccbin", f"{call.root}/{host}"]
    if call.is_a_question:
        return flags
    flags += [*(f"-Xcompiler={flag}" for flag in settings.host_flags), f"--threads={settings.threads}"]
    if source:
        # As for our own kernels, in native/plan.py.
        flags += ["--objdir-as-tempdir", *(f"-X{tool}=--orig_src_path_name={source}" for tool in ("cudafe", "cicc"))]
        flags.append(f"--frandom-seed={source}")
    return flags


def _note(call: Call, command: CompilerCommand, result: CompilerResult) -> None:
    output, kept = str(Path(call.output).resolve()), result.errors[:_ERRORS_KEPT] * bool(result.status)
    for source in call.sources or [""]:
        name = source and os.path.relpath(source, call.workspace)
        facts = (output, result.status, command.words, command.gpus, command.changes, kept, result.route)
        Compilation(call.program, name, sha256_of(source), *facts).note(call.workspace)


def _show_version(call: Call) -> int:
    """Projects hold nvcc's release against torch's, though CUDA's minor releases mix. CMake needs the true one."""
    real = subprocess.run(
        [call.workspace / call.settings.programs["nvcc"], "--version"], stdout=subprocess.PIPE, text=True
    )
    release = call.settings.cuda_release
    shown = re.sub(r"(release |, V|cuda_)\d+\.\d+", rf"\g<1>{release}", real.stdout)
    print(shown, end="")
    if shown != real.stdout:
        _note(
            call,
            CompilerCommand(call.words, changes=[f"Had `nvcc --version` name torch's release, {release}"]),
            CompilerResult(0),
        )
    return real.returncode


def _pretend(call: Call) -> int:
    """In a trial, every file of the project compiles to an empty object."""
    _note(call, CompilerCommand(call.words), CompilerResult(0))
    shim = call.workspace / ("cuda/bin" if call.is_nvcc else "bin") / call.program
    size = sum(Path(each).stat().st_size for each in call.sources if Path(each).is_file())
    facts = (str(Path.cwd()), dict(os.environ), call.output, call.is_nvcc, size)
    Request([str(shim), *call.words], *facts).write(call.workspace)
    return subprocess.call([call.workspace / call.settings.programs["gcc"], "-xc", "-c", os.devnull, "-o", call.output])
