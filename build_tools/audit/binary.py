"""What one library or program needs, offers and holds."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from build_tools.audit import fatbin
from build_tools.audit.elf import Elf
from build_tools.descriptions.target import Architecture

ORIGIN = re.compile(r"\$(ORIGIN|\{ORIGIN\})(?=/|$)")
TORCH_LIBRARY = re.compile(r"lib(c10|torch|shm)\w*\.so")
# Mangled names in torch's C++ namespaces, and its Python bindings. The stable ABI is plain C.
UNSTABLE_TORCH = re.compile(r"_Z(?:T[VISHW]|GV)?Z?NK?(?:2at|3c10|4c10d|5torch|6caffe2)|(?:_Z\d+)?THP[A-Z]")

_CUDA_LIBRARY = re.compile(r"lib(?:cudart|cublas|cublasLt|nvrtc|nvJitLink)(?:-\w+)?\.so\.([0-9]{1,2})\b")
# Where an installer puts the members of NAME.data/KEY/, from site-packages.
_DATA_PLACES = {"scripts": "../../../bin/", "data": "../../../", "headers": "../../../include/site/python3/name/"}


@dataclass(eq=False)
class Binary:
    path: Path  # where it is, or would be once installed
    machine: str | None
    is_program: bool
    soname: str
    needed: list[str]
    needed_versions: list[tuple[str, str]]
    undefined: set[str]
    rpath: list[str]
    runpath: list[str]
    # These take long to read, or much memory, and so are read only on request.
    versions: set[str] = field(default_factory=set)
    defined: set[str] = field(default_factory=set)
    cuda_major: int | None = None
    machine_code: list[Architecture] = field(default_factory=list)
    ptx: list[Architecture] = field(default_factory=list)

    @classmethod
    def read(cls, file: BinaryIO, path: Path, *, exports: bool = True, gpu_code: bool = False) -> "Binary":
        elf = Elf(file)
        binary = cls(
            path=path,
            machine=elf.machine,
            is_program=any(section.name == ".interp" for section in elf.sections),
            soname=next(iter(elf.dynamic_strings("DT_SONAME")), path.name),
            needed=elf.dynamic_strings("DT_NEEDED"),
            needed_versions=elf.needed_versions(),
            undefined=elf.undefined_symbols(),
            rpath=[entry for text in elf.dynamic_strings("DT_RPATH") for entry in text.split(":")],
            runpath=[entry for text in elf.dynamic_strings("DT_RUNPATH") for entry in text.split(":")],
        )
        if exports:
            binary.versions, binary.defined = elf.defined_versions(), elf.defined_symbols()
        if gpu_code:
            code = fatbin.embedded(elf)
            binary.machine_code, binary.ptx = code["machine"], code["ptx"]
            linked = next((int(match[1]) for name in binary.needed if (match := _CUDA_LIBRARY.match(name))), None)
            binary.cuda_major = linked or fatbin.cuda_major(elf)
        return binary

    def folders(self, entries: Iterable[str]) -> list[Path]:
        """Where these entries of its search paths lead."""
        return [Path(os.path.normpath(ORIGIN.sub(lambda _: str(self.path.parent), each))) for each in entries if each]

    def runs_on(self, gpu: Architecture) -> bool:
        compiles = any(each.runs_on(gpu, as_ptx=True) for each in self.ptx)
        return compiles or any(each.runs_on(gpu) for each in self.machine_code)


def installed_path(member: str, site_packages: Path) -> Path:
    relative = re.sub(r"^[^/]+\.data/([^/]+)/", lambda match: _DATA_PLACES.get(match[1], ""), member)
    return Path(os.path.normpath(site_packages / relative))
