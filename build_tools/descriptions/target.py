"""What a wheel is built for: a processor, a CUDA release and GPU architectures."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from build_tools.support.errors import UsageError

_SPELLING = re.compile(r"(?:sm_?|compute_)?([1-9]\d?)\.?(\d)([af]?)(?:\+ptx)?", re.ASCII)
_OPTION = "--cuda-archs or TORCH_CUDA_ARCH_LIST"
# The first major version that has each suffix.
_SUFFIXES = {"": 1, "a": 9, "f": 10}
# What torch's extension builder means by each name.
_GENERATIONS = {
    "pascal": "6.0 6.1",
    "volta": "7.0",
    "turing": "7.5",
    "ampere": "8.0 8.6",
    "ampere+tegra": "8.7",
    "ada": "8.9",
    "hopper": "9.0",
    "blackwell": "10.0 10.3 12.0 12.1",
    "blackwell+tegra": "11.0",
}
# 12.9 is the last CUDA 12, so this list is closed.
_KNOWN_TO_CUDA_12 = ("8.0", "8.6", "8.7", "8.9", "9.0", "10.0", "10.1", "10.3", "12.0", "12.1")

X86, ARM = PROCESSORS = ("x86_64", "aarch64")
OLDEST = "5.0"  # that any nvcc here compiles for
CUDA_MAJORS = ("12", "13")
NCCL_MODES = ("full", "pruned", "none")


@dataclass(frozen=True, order=True)
class Architecture:
    """A compute capability. Suffix "a" ties code to that exact GPU, and "f" to its family."""

    major: int
    minor: int
    suffix: str = ""

    @classmethod
    def parse(cls, text: str) -> "Architecture":
        """Read "9.0", "10.0f", "sm_90a", "9.0+PTX" and their like; raises ValueError for anything else."""
        if not (match := _SPELLING.fullmatch(text.lower())) or int(match[1]) < _SUFFIXES[match[3]]:
            raise ValueError(f"{text!r} is not a GPU architecture")
        return cls(int(match[1]), int(match[2]), match[3])

    @property
    def plain(self) -> "Architecture":
        return Architecture(self.major, self.minor)

    @property
    def code(self) -> str:
        """As nvcc writes it after sm_ or compute_."""
        return f"{self.major}{self.minor}{self.suffix}"

    @property
    def needs_cuda_13(self) -> bool:
        return self.major >= 8 and str(self.plain) not in _KNOWN_TO_CUDA_12

    def runs_on(self, gpu: "Architecture", *, as_ptx: bool = False) -> bool:
        """Whether code for this architecture runs on that GPU. The driver compiles plain PTX for any later one."""
        if as_ptx and not self.suffix:
            return self <= gpu
        return self.major == gpu.major and (self.minor == gpu.minor if self.suffix == "a" else self.minor <= gpu.minor)

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}{self.suffix}"


# Its warpgroup instructions exist only in 9.0a, and no other GPU runs 9.0. So the two are one, built as 9.0a.
HOPPER = Architecture(9, 0)


@dataclass(frozen=True)
class Target:
    processor: str  # as wheel tags name it
    cuda: str | None = None  # nvcc's version, unless there are no architectures
    architectures: tuple[Architecture, ...] = ()

    @property
    def ptx(self) -> Architecture:
        """The last architecture also ships as PTX, which newer GPUs compile when they load it."""
        return self.architectures[-1].plain


def named_architectures(text: str, where: str = _OPTION) -> set[Architecture]:
    """Those of "8.0 9.0", "9.0+PTX;8.0", "sm_90a,Ampere" and their like, or none for "none"."""
    typed = re.findall(r"[^\s,;]+", text.lower())
    words = [word for each in typed for word in _GENERATIONS.get(each.removesuffix("+ptx"), each).split()]
    try:
        found = set() if words == ["none"] else set(map(Architecture.parse, words or [text]))
    except ValueError as error:
        raise UsageError(f'{error}. In {where}, write a list such as "8.0 9.0" or "Hopper", or "none".') from None
    # nvcc refuses both forms at once, and a family's code runs wherever the plain code does.
    return found - {each.plain for each in found if each.suffix == "f"}


def parse_architectures(text: str, where: str = _OPTION, oldest: str = OLDEST) -> tuple[Architecture, ...]:
    """The named architectures, sorted, as declared libraries are built for them."""
    found = sorted({HOPPER if each.plain == HOPPER else each for each in named_architectures(text, where)})
    if found and found[0] < Architecture.parse(oldest):
        raise UsageError(
            f"the CUDA kernels need architecture {oldest} or later, and {found[0]} is older. Take it out of {where}."
        )
    return tuple(found)


def format_architectures(architectures: Iterable[Architecture]) -> str:
    return " ".join(map(str, architectures)) or "none"
