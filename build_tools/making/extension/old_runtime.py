"""Linking a new gcc's code so that it runs with an old machine's libstdc++, as the manylinux images do.

An extension passes C++ objects to torch, so the two must share one libstdc++. It is linked against a stand-in that has
only what the oldest supported machine's has, and the few newer functions are copied in from the static library.
"""

import re
from pathlib import Path

from build_tools.audit import manylinux
from build_tools.native.toolchain import Toolchain
from build_tools.support.cache import Cache
from build_tools.support.files import fingerprint, sha256_file
from build_tools.support.process import run

OLDEST_GLIBC = (2, 28)
LINK_FLAGS = ("-Wl,--exclude-libs,libstdc++.a:libstreams.a",)

_SONAME = "libstdc++.so.6"
_SYMBOL = re.compile(r"(?m)\b(FUNC|OBJECT|TLS) +\w+ +DEFAULT +\d+ +(\w+)@(@?)(\S+)")
_KINDS = {"FUNC": (".text", "function"), "OBJECT": (".data", "object"), "TLS": (".section .tbss", "tls_object")}
# <iostream> asks for this mark of a runtime that starts the streams by itself. The static one would start them anew.
_STREAMS = """
#include <ios>
static std::ios_base::Init streams;
namespace std { void ios_base_library_init() {} }
"""


def old_runtime(toolchain: Toolchain, tools: Path, cache: Cache) -> Path:
    """A folder to put first on the linker's path. `tools` is where the toolchain was provided."""

    def program(name: str) -> Path:
        return tools / f"{toolchain.cxx.removesuffix('g++')}{name}"

    def is_old(version: str) -> bool:
        needed = manylinux.real_tag(toolchain.processor, {_SONAME: [version]}, [])
        return manylinux.is_true("manylinux_{}_{}_{}".format(*OLDEST_GLIBC, toolchain.processor), needed)

    def fill(folder: Path) -> None:
        real = run([program("g++"), "-print-file-name=libstdc++.so"]).strip()
        found = _SYMBOL.findall(run([program("readelf"), "--dyn-syms", "--wide", real]))
        old = set(filter(is_old, {version for *_, version in found}))
        # Of a symbol's versions, the default one comes last and wins.
        symbols = {
            name: (kind, version)
            for kind, name, _, version in sorted(found, key=lambda each: each[2:])
            if version in old
        }
        definitions = (
            "{1}\n.globl {0}\n.type {0},%{2}\n{0}: .zero 8\n".format(name, *_KINDS[kind])
            for name, (kind, _) in symbols.items()
        )
        (folder / "old.s").write_text("".join(definitions))
        members = {
            version: "".join(f"{name};" for name in symbols if symbols[name][1] == version) for version in sorted(old)
        }
        (folder / "old.map").write_text("".join(f"{version} {{{names}}};\n" for version, names in members.items()))
        (folder / "streams.cpp").write_text(_STREAMS)
        stand_in = ("-shared", "-nostdlib", f"-Wl,-soname,{_SONAME},--version-script=old.map,-z,noexecstack")
        run([program("g++"), *stand_in, "old.s", "-o", "libold.so"], cwd=folder)
        run([program("g++"), "-O2", "-fPIC", "-c", "streams.cpp"], cwd=folder)
        run([program("ar"), "rcsD", "libstreams.a", "streams.o"], cwd=folder)
        run([program("objcopy"), "-D", "--strip-debug", Path(real).with_suffix(".a"), "libstdc++.a"], cwd=folder)
        (folder / "libstdc++.so").write_text("GROUP(-lold -lstreams -l:libstdc++.a)\n")

    return cache.entry(
        "tools", f"old-runtime-{fingerprint(toolchain.packages['gcc'], sha256_file(Path(__file__)))}", fill
    )
