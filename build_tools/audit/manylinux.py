"""The oldest manylinux policy that a set of libraries meets, by auditwheel's own policy data.

auditwheel itself unpacks the whole wheel and resolves libraries against the machine that it runs on, so its verdict
on a wheel that leaves torch or CUDA to other packages depends on what happens to be installed.
"""

import json
import re
from collections.abc import Collection, Mapping
from functools import cache
from importlib import resources
from typing import Any

_ALIASES = {"manylinux1": (2, 5), "manylinux2010": (2, 12), "manylinux2014": (2, 17)}
_LOADER = re.compile(r"ld-linux.*\.so\.\d|ld64\.so\.\d")
_MUSL = re.compile(r"(libc\.musl|ld-musl)-\w+\.so\.1")


@cache
def _policies() -> list[dict[str, Any]]:
    """Oldest first."""
    text = (resources.files("auditwheel") / "policy" / "manylinux-policy.json").read_text(encoding="utf-8")
    return sorted((policy for policy in json.loads(text) if policy["priority"]), key=lambda policy: -policy["priority"])


def is_system_library(name: str) -> bool:
    """Whether a wheel may expect the system to have this library."""
    known = any(name in policy["lib_whitelist"] for policy in _policies())
    return known or bool(_LOADER.fullmatch(name) or _MUSL.fullmatch(name))


def real_tag(machine: str, needs: Mapping[str, Collection[str]], symbols: Collection[str]) -> str:
    """The widest platform tag that is true. Of the libraries needed and their versions, only the system's count."""
    libraries = set(filter(is_system_library, needs))
    if any(map(_MUSL.fullmatch, libraries)):
        return f"musllinux_{machine}"  # musl has no symbol versions, so its release cannot be read.
    wanted = [version.partition("_") for name in libraries for version in needs[name]]
    for policy in _policies():
        if (
            (allowed := policy["symbol_versions"].get(machine)) is not None
            and all(name in policy["lib_whitelist"] or _LOADER.fullmatch(name) for name in libraries)
            and not any(each in symbols for name in libraries for each in policy["blacklist"].get(name, ()))
            and all(family not in allowed or number in allowed[family] for family, _, number in wanted)
        ):
            return f"{policy['name']}_{machine}"
    return f"linux_{machine}"


def is_true(declared: str, real: str) -> bool:
    """Whether libraries whose widest tag is `real` work wherever `declared` promises."""
    declared_family, declared_version, declared_machine = _split(declared)
    real_family, real_version, real_machine = _split(real)
    if declared_machine != real_machine:
        return False
    if declared_family == "manylinux":
        return real_family == "manylinux" and real_version <= declared_version
    # A library that needs nothing of libc meets the oldest manylinux policy, and works on musl too.
    return declared_family == "linux" or real_family == "musllinux" or real_version == _ALIASES["manylinux1"]


def _split(tag: str) -> tuple[str, tuple[int, ...], str]:
    if match := re.fullmatch(r"(manylinux|musllinux)_([0-9]{1,3})_([0-9]{1,3})_(.+)", tag):
        return match[1], (int(match[2]), int(match[3])), match[4]
    family, _, machine = tag.partition("_")
    return ("manylinux", _ALIASES[family], machine) if family in _ALIASES else (family, (), machine)
