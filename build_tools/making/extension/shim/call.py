"""What a project asks of a compiler."""

import os
from dataclasses import dataclass
from pathlib import Path

from build_tools.making.extension.shim.files import SOURCE, ShimSettings

UNDER_NVCC = "PINION_UNDER_NVCC"  # is set for what nvcc starts
NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")

_STOPS_EARLY = {"-c", "-E", "-S", "-M", "-MM", "-fsyntax-only", "-dc", "-dw", "-ptx", "-cubin", "-fatbin", "--compile"}


@dataclass(frozen=True)
class Call:
    workspace: Path
    settings: ShimSettings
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
