"""The variables that the user gives a project's build. Each reaches it, or is refused by name."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping

from build_tools.making.extension.shim.corrections import ABI, NATIVE
from build_tools.support.errors import UsageError

# The shims pass these to the compilers, since no backend passes them all.
_FLAGS = ("CPPFLAGS", "CFLAGS", "CXXFLAGS", "LDFLAGS", "CUDAFLAGS", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_GPU_OPTION = re.compile(r"(^|\s)(-gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code)\b")
_FROM_OPTION = "the architectures come from --cuda-archs"
_PINNED = "the compilers are the pinned ones, whose hashes the wheel records"
_SECRET = "the wheel would record that secret, and a build with no network needs none"
_RESERVED = {
    r"TORCH_CUDA_ARCH_LIST|CUDAARCHS|CMAKE_CUDA_ARCHITECTURES": _FROM_OPTION,
    r"CC|CXX|CUDACXX|CUDAHOSTCXX|NVCC_CCBIN|PYTORCH_NVCC|CUDA_HOME|CUDA_PATH|CMAKE_TOOLCHAIN_FILE": _PINNED,
    r"CCACHE_\w+|PINION_\w+|TMPDIR|PWD": "the tool sets that for the compilers itself",
    r"(\w+_)?(TOKEN|SECRET|PASSWORD|CREDENTIALS?|(API|ACCESS|PRIVATE|SECRET)_KEY)": _SECRET,
}


def from_pairs(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Flags that are given in several parts are joined."""
    variables: dict[str, str] = {}
    for name, value in pairs:
        if name in variables and name.endswith("FLAGS"):
            variables[name] += f" {value}"
        elif variables.setdefault(name, value) != value:
            raise UsageError(f"--env gives {name} two values, {variables[name]!r} and {value!r}. Leave one out.")
    return variables


def check_variables(variables: Mapping[str, str], has_cuda: bool) -> None:
    for name, value in variables.items():
        reasons = [reason for pattern, reason in _RESERVED.items() if re.fullmatch(pattern, name)]
        if re.search(r"://[^/\s]+:[^/\s]+@", value):
            reasons.append(_SECRET)
        if native := NATIVE.search(value):
            reasons.append(f"{native[0]} would tie the wheel to this machine. Name a level, as in -march=x86-64-v3")
        if name in _FLAGS and _GPU_OPTION.search(value):
            reasons.append(_FROM_OPTION)
        if name in _FLAGS and name.startswith(("CUDA", "NVCC")) and not has_cuda:
            reasons.append("a build with --cuda-archs none has no nvcc")
        if reasons and (name, value) not in (("CC", "gcc"), ("CXX", "g++")):
            raise UsageError(f"the variable {name} cannot be used: {reasons[0]}.")
    user_flags(variables)


def check_abi(variables: Mapping[str, str], abi: int) -> None:
    for name, value in variables.items():
        if (match := ABI.search(value)) and int(match[1]) != abi:
            raise UsageError(f"the variable {name} has {match[0]}, and this torch was built with {abi}. Leave it out.")


def user_flags(variables: Mapping[str, str]) -> dict[str, list[str]]:
    flags = {}
    for name in (name for name in _FLAGS if name in variables):
        try:
            flags[name] = shlex.split(variables[name])
        except ValueError as error:
            raise UsageError(f"{name} cannot be split into flags: {error}. Quote it as a shell would.") from None
    return flags


def combined(ours: Mapping[str, str], users: Mapping[str, str]) -> dict[str, str]:
    """The user's flags and folders come after ours, and their other values take the place of ours."""

    def joined(name: str) -> str:
        separator = " " if name in _FLAGS else os.pathsep if name.endswith("PATH") else None
        return separator.join([ours[name], users[name]]) if separator and name in ours else users[name]

    return {**ours, **{name: joined(name) for name in users}}
