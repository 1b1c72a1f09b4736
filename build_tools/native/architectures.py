"""GPU architectures, as people type them and as nvcc wants them."""

import re
from collections.abc import Sequence

from build_tools.errors import UsageError

OLDEST = (8, 0)
# Hopper's warpgroup instructions exist only in its architecture-specific form.
_SUFFIXES = {"9.0": "a"}
_SPELLING = re.compile(r"(?:sm_?|compute_)?(?P<major>[1-9]\d?)\.?(?P<minor>\d)(?P<suffix>a?)(?:\+ptx)?", re.ASCII)


def parse_architectures(text: str, where: str = "--cuda-archs or TORCH_CUDA_ARCH_LIST") -> tuple[str, ...]:
    """("8.0", "9.0") from "8.0 9.0", "9.0+PTX;8.0", "sm_80,sm_90" and their like, or () from "none"."""
    words = re.findall(r"[^\s,;]+", text.lower())
    if words == ["none"]:
        return ()
    found = set()
    for word in words or [text]:
        match = _SPELLING.fullmatch(word)
        if not match or match["suffix"] not in ("", _SUFFIXES.get(f"{match['major']}.{match['minor']}")):
            raise UsageError(
                f'{word!r} is not a GPU architecture. In {where}, write a list such as "8.0 9.0" or "sm_90", or "none".'
            )
        if (capability := (int(match["major"]), int(match["minor"]))) < OLDEST:
            raise UsageError(
                f"the CUDA kernels need architecture 8.0 or later, and {word} is older. Take it out of {where}."
            )
        found.add(capability)
    return tuple(f"{major}.{minor}" for major, minor in sorted(found))


def number(architecture: str) -> str:
    return architecture.replace(".", "")


def gencode_flags(architectures: Sequence[str]) -> list[str]:
    """Machine code for each architecture, and the PTX of the last, which newer GPUs compile when they load it."""
    targets = [number(architecture) + _SUFFIXES.get(architecture, "") for architecture in architectures]
    ptx = number(architectures[-1])
    return [
        *(f"-gencode=arch=compute_{target},code=sm_{target}" for target in targets),
        f"-gencode=arch=compute_{ptx},code=compute_{ptx}",
    ]
