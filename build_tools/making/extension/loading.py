"""Whether a built wheel will load beside its torch, worked out from the files alone.

The machine's own libraries play no part. A wheel may count on manylinux's, the GPU driver's, and those of torch and of
the dependencies that it declares.
"""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from build_tools.audit import elf, manylinux
from build_tools.audit.binary import Binary, installed_path
from build_tools.audit.installed import Installed
from build_tools.audit.loader import Loader, Process
from build_tools.audit.report import several
from build_tools.descriptions.host import Host
from build_tools.making.extension.cuda_home import DRIVER, DRIVER_STUB
from build_tools.making.extension.outcomes import Amendments, BuildAgainError
from build_tools.making.extension.workspace import Workspace
from build_tools.support import machine
from build_tools.support.errors import ToolError
from build_tools.support.process import run

_SYSTEM_FOLDERS = ("toolchain/gcc/*/sysroot/lib64", "toolchain/gcc/*/sysroot/usr/lib64", "toolchain/gcc/lib")


class Loading:
    """The wheel's binaries, as if they were installed beside torch."""

    def __init__(self, files: Mapping[str, bytes], workspace: Workspace) -> None:
        self._root, self._torch = workspace.root, (workspace.root / "torch").resolve()
        found = (path for folder in _SYSTEM_FOLDERS for path in self._root.glob(f"{folder}/*.so*"))
        system = {path.name: [path] for path in found if manylinux.is_system_library(path.name)}
        system[DRIVER] = [self._root / DRIVER_STUB]
        self._host = Host(workspace.python.resolve(), [], {}, self._torch, [], [], system, None, [], default_folders=[])
        binaries = (
            (name, Binary.read(io.BytesIO(content), installed_path(name, self._torch)))
            for name, content in files.items()
            if content.startswith(elf.MAGIC)
        )
        self.binaries = {name: binary for name, binary in binaries if binary.machine == machine.processor()}
        self._code = b"\n".join(content for name, content in files.items() if name.endswith(".py"))
        self._use([])

    @property
    def torch_python(self) -> set[str]:
        """The symbols that only torch's Python bindings have."""
        bindings = self._before.loaded["libtorch_python.so"]
        return bindings.defined.difference(*(each.defined for each in _closure(bindings, self._before)[1:]))

    def require(self, dependencies: Callable[[], list[Path]], amendments: Amendments) -> None:
        """Raises BuildAgainError if other link flags would cure it. `dependencies` installs the declared ones."""
        problems, cures = self._problems(amendments)
        if problems:
            try:
                folders = dependencies()
            except ToolError as error:
                problems.append(f"Its dependencies might have that, and cannot be had: {error}")
            else:
                if folders:
                    self._use(folders)
                    problems, cures = self._problems(amendments)
        if cures != Amendments():
            raise BuildAgainError(cures)
        if problems:
            raise ToolError("the project built a wheel that cannot load:" + "".join(f"\n  {each}" for each in problems))

    def _use(self, dependencies: list[Path]) -> None:
        self._folders = [self._torch, *dependencies]
        elsewhere = Installed(list(map(str, self._folders))).libraries(without="")
        self._theirs = [path for paths in elsewhere.values() for path in paths if not path.is_relative_to(self._torch)]
        # All is installed in one folder, so a search path from the wheel leads into its dependencies too.
        moved = {self._installed(path): path for path in self._theirs}
        self._loader = loader = Loader(self._host, self.binaries.values(), elsewhere, moved)
        names = ("libtorch_global_deps.so", "libtorch_python.so")
        roots = list(
            filter(None, map(loader.open, [self._host.python, *(self._torch / "torch/lib" / n for n in names)]))
        )
        self._before = loader.load(roots, Process())
        # torch loads only the first of the two for all to see.
        self._global = [each for root in roots[:2] for each in _closure(root, self._before)]

    def _installed(self, path: Path) -> Path:
        return next(self._torch / path.relative_to(each) for each in self._folders if path.is_relative_to(each))

    def _problems(self, applied: Amendments) -> tuple[list[str], Amendments]:
        problems, cures = [], Amendments()
        processes = {binary: self._loader.load([binary], self._before) for binary in self.binaries.values()}
        for member, binary in self.binaries.items():
            # Another of the wheel's binaries may load this one, and then lends it its symbols and search path.
            users = {root: process for root, process in processes.items() if binary in _closure(root, process)}
            for problem, flags, change in (*self._libraries(binary, users), *self._symbols(binary, users)):
                if not flags or flags in applied.link_flags:
                    problems.append(f"{member} {problem}")
                elif flags not in cures.link_flags:
                    cures |= Amendments(link_flags=(flags,), changes=(change,))
        return problems, cures

    def _libraries(self, binary: Binary, users: Mapping[Binary, Process]) -> Iterator[tuple[str, str, str]]:
        """Each problem, with the link flag that would cure it and that change in words."""
        for name in binary.needed:
            if all(name in process.missing for process in users.values()):
                if not (manylinux.is_system_library(name) or name.startswith((DRIVER, "libnvidia-"))):
                    cure = "The project must ship it, or declare the package that has it; --patch can add either."
                    yield f"needs {name}, which neither the wheel, torch nor a declared dependency has. {cure}", "", ""
            elif all(name in process.stranded for process in users.values()) and not self._is_loaded_by_hand(name):
                folder = self._installed(users[binary].stranded[name].path).parent
                path = f"$ORIGIN/{os.path.relpath(folder, binary.path.parent)}".removesuffix("/.")
                problem = f"needs {name}, which no search path leads to under that name. Correct that with --patch."
                yield problem, f"-Wl,-rpath,{path}", f"Added the search path {path}"

    def _is_loaded_by_hand(self, name: str) -> bool:
        return name.partition(".so")[0].encode() in self._code and (b"CDLL" in self._code or b"ibrary(" in self._code)

    def _symbols(self, binary: Binary, users: Mapping[Binary, Process]) -> Iterator[tuple[str, str, str]]:
        if set(binary.needed).intersection(users[binary].missing):  # That library may well have them.
            return
        seen = [*self._global, *(each for root, process in users.items() for each in _closure(root, process))]
        seen += self.binaries.values() if b"RTLD_GLOBAL" in self._code else ()
        absent = _undefined(binary.undefined, seen)
        if absent:  # A dependency may load its libraries for all to see.
            absent = _undefined(absent, filter(None, map(self._loader.open, self._theirs)))
        ours = (each for each in self._before.loaded.values() if each.path.is_relative_to(self._torch))
        for each in (*reversed(list(ours)), self._loader.open(self._root / DRIVER_STUB)) if absent else ():
            if each and (offered := absent & each.defined):
                absent -= offered
                flag = f"-Wl,--push-state,--as-needed,{each.path if each.soname != DRIVER else '-lcuda'},--pop-state"
                problem = (
                    f"uses {self._named(offered)}, and is not linked with {each.soname}. Correct that with --patch."
                )
                yield problem, flag, f"Linked {each.soname}, whose symbols the project uses"
        if absent:
            cause = "A source file or a library may be missing from its build, or it was written for another torch."
            yield f"uses {self._named(absent)}, which nothing that it loads defines. {cause}", "", ""

    def _named(self, symbols: Iterable[str]) -> str:
        return several(run([self._root / "bin/c++filt"], stdin="\n".join(sorted(symbols))).splitlines())


def _closure(binary: Binary, process: Process) -> list[Binary]:
    """It and all that it needs."""
    found = [binary]
    for each in found:
        needed = (process.loaded[name] for name in each.needed if name in process.loaded)
        found.extend(other for other in needed if other not in found)
    return found


def _undefined(symbols: set[str], binaries: Iterable[Binary]) -> set[str]:
    for binary in binaries:
        symbols = symbols - binary.defined
    return symbols
