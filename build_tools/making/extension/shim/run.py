"""One call of a compiler: `_command` decides its words, and `_execute` runs them.

A compiler sees every path as relative to its own folder, so that the build's place reaches neither its output nor
ccache's keys.
"""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from build_tools.making.extension.shim import corrections
from build_tools.making.extension.shim.corrections import CURES, OWN_GPUS, OWN_STANDARD, Cure
from build_tools.making.extension.shim.files import SOURCE, TRIAL, Compilation, Settings, read_journal
from build_tools.making.extension.shim.gpus import with_gpus
from build_tools.making.extension.shim.words import normalised, relative, sources, without_search_paths

# The headers that hide C++20's lerp lie here, and CMake sets this for all that it starts.
NO_LERP, CMAKE_VARIABLE = "no-lerp", "PINION_IN_CMAKE"

_WORKING_FOLDER = "/proc/self/cwd"
_UNDER_NVCC = "PINION_UNDER_NVCC"
_STOPS_EARLY = {"-c", "-E", "-S", "-M", "-MM", "-fsyntax-only", "-dc", "-dw", "-ptx", "-cubin", "-fatbin", "--compile"}
_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_ERRORS_KEPT = 20_000  # characters


@dataclass(frozen=True)
class Call:
    workspace: Path
    settings: Settings
    program: str  # gcc, g++ or nvcc
    words: list[str]
    sources: list[str]
    output: str

    @property
    def is_nvcc(self) -> bool:
        return self.program == "nvcc"

    @property
    def is_cxx(self) -> bool:
        return bool(self.sources) and (self.program != "gcc" or not self.sources[0].endswith(".c"))

    @property
    def links(self) -> bool:
        return bool(self.output or self.sources) and not _STOPS_EARLY.intersection(self.words)

    @property
    def compiles(self) -> bool:
        return bool(self.sources) and bool({"-c", "-dc"}.intersection(self.words)) and not self.is_a_question

    @property
    def is_a_question(self) -> bool:
        """As `--version` and CMake's trials are. Nothing of them is shipped, and their paths must hold anywhere."""
        return not (self.sources or self.output) or "CMakeFiles" in Path.cwd().parts

    @property
    def is_the_projects(self) -> bool:
        return any(Path(each).resolve().is_relative_to(self.workspace / SOURCE) for each in self.sources)

    @property
    def root(self) -> str:
        return str(self.workspace) if self.is_a_question else os.path.relpath(self.workspace)


@dataclass
class Command:
    words: list[str]
    gpus: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)

    def change(self, words: list[str], description: str) -> None:
        self.changes += [description] * bool(description and words != self.words)
        self.words = words


def main(workspace: str, program: str, *given: str) -> int:
    settings, words = Settings.read(Path(workspace)), list(normalised(given, program == "nvcc"))
    output = words[words.index("-o") + 1] if "-o" in words[:-1] else ""
    call = Call(Path(workspace), settings, program, words, sources(words), output)
    if program == "nvcc" and words in (["--version"], ["-V"]) and CMAKE_VARIABLE not in os.environ:
        return _show_version(call)
    if (call.workspace / TRIAL).exists() and call.compiles and call.is_the_projects and call.output:
        return _pretend(call)
    command = _command(call, [])
    status, errors = _execute(call, command.words)
    if call.is_cxx and call.is_the_projects and not call.is_a_question:
        command, status, errors = _cured(call, command, status, errors)
    sys.stderr.buffer.write(os.fsencode(errors))
    if not call.is_a_question and not (_UNDER_NVCC in os.environ and call.sources):
        _note(call, command, status, errors)
    return status


def _cured(call: Call, command: Command, status: int, errors: str) -> tuple[Command, int, str]:
    """A cure stays if the file then compiles, or if it mends some of the errors."""
    cures: list[Cure] = []
    for cure in (*CURES, OWN_GPUS, OWN_STANDARD):
        if not 0 < status < 128 or not re.search(cure.sign, errors):
            continue
        if (other := _command(call, [*cures, cure])).words != command.words:
            new_status, new_errors = _execute(call, other.words)
            if new_status == 0 or (cure in CURES and _error_lines(errors) - _error_lines(new_errors)):
                command, status, errors, cures = other, new_status, new_errors, [*cures, cure]
    return command, status, errors


def _error_lines(errors: str) -> set[str]:
    return set(re.findall(r".*: (?:fatal )?error\b.*", errors))


def _command(call: Call, cures: Sequence[Cure]) -> Command:
    settings, root = call.settings, call.root
    command = Command(call.words if _UNDER_NVCC in os.environ and call.sources else _with_user_flags(call))
    command.change(
        corrections.for_any_processor(command.words), "Compiled for any processor, in place of -march=native"
    )
    if call.is_cxx and _UNDER_NVCC not in os.environ:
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
    flags = flags | {name: shlex.split(os.environ[name]) for name in _NVCC_VARIABLES if name in os.environ}
    if call.is_nvcc:
        names = ["CUDAFLAGS", "CPPFLAGS", *_NVCC_VARIABLES] if call.sources or call.output else []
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


def _correct_cxx(call: Call, command: Command, cures: Sequence[Cure]) -> None:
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


def _correct_nvcc(call: Call, command: Command, cures: Sequence[Cure]) -> None:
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


def _execute(call: Call, words: Sequence[str]) -> tuple[int, str]:
    """The exit status, as a shell gives it, and what was said on standard error."""
    settings, root = call.settings, call.root
    command, check, temporary = [f"{root}/{settings.programs[call.program]}", *words], settings.identity, ""
    variables = {name: value for name, value in os.environ.items() if name not in _NVCC_VARIABLES}
    variables |= settings.variables | {"PWD": _WORKING_FOLDER, "TMPDIR": f"{root}/tmp"}
    if call.is_nvcc:
        variables |= {_UNDER_NVCC: "1", "CCACHE_COMPILERTYPE": "nvcc"}
        # ccache sees only one of nvcc's preprocessor passes.
        check += settings.headers + "".join(map(_sha256, call.sources))
        if call.compiles and call.output:
            # nvcc's temporary files lie beside the object, and their names reach its symbols.
            name = command[place := command.index("-o") + 1].replace(str(call.workspace), "")
            command[place] = temporary = f"{root}/tmp/{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.o"
    variables["CCACHE_COMPILERCHECK"] = f"string:{check}"
    ccache = [settings.ccache] if settings.ccache and call.compiles and _UNDER_NVCC not in os.environ else []
    result = subprocess.run([*ccache, *command], env=variables, stderr=subprocess.PIPE)
    if ccache and 0 < result.returncode < 128 and not result.stderr:  # On a full disk, ccache loses what was said.
        result = subprocess.run(command, env=variables, stderr=subprocess.PIPE)
    if temporary and result.returncode == 0:
        shutil.move(temporary, call.output)
    return result.returncode if result.returncode >= 0 else 128 - result.returncode, os.fsdecode(result.stderr)


def _note(call: Call, command: Command, status: int, errors: str) -> None:
    output, kept = str(Path(call.output).resolve()), errors[:_ERRORS_KEPT] * bool(status)
    for source in call.sources or [""]:
        name = source and os.path.relpath(source, call.workspace)
        facts = (output, status, command.words, command.gpus, command.changes, kept)
        Compilation(call.program, name, _sha256(source), *facts).note(call.workspace)


def _show_version(call: Call) -> int:
    """Projects hold nvcc's release against torch's, though CUDA's minor releases mix. CMake needs the true one."""
    real = subprocess.run(
        [call.workspace / call.settings.programs["nvcc"], "--version"], stdout=subprocess.PIPE, text=True
    )
    release = call.settings.cuda_release
    shown = re.sub(r"(release |, V|cuda_)\d+\.\d+", rf"\g<1>{release}", real.stdout)
    print(shown, end="")
    if shown != real.stdout:
        _note(call, Command(call.words, changes=[f"Had `nvcc --version` name torch's release, {release}"]), 0, "")
    return real.returncode


def _pretend(call: Call) -> int:
    """In a trial, every file of the project compiles to an empty object."""
    _note(call, Command(call.words), 0, "")
    return subprocess.call([call.workspace / call.settings.programs["gcc"], "-xc", "-c", os.devnull, "-o", call.output])


def _sha256(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if Path(file).is_file() else ""
