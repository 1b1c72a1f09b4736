"""Wheels of a torch that is a few small real libraries, and of extensions that link them."""

import functools
import tempfile
import zipfile
from pathlib import Path

from sample_wheels import compile_library, record_row

LOADS_ITS_LIBRARIES = """\
import ctypes, pathlib
from .version import __version__
ctypes.CDLL(str(pathlib.Path(__file__).with_name("lib") / "libtorch_python.so"))
"""


def steady_wheel(folder, name, version, files, *fields, tag="py3-none-any"):
    """The same bytes each time. `fields` are further lines of its metadata."""
    stem = f"{name.replace('-', '_')}-{version}"
    members = files | {
        f"{stem}.dist-info/METADATA": "\n".join(
            ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *fields, ""]
        ),
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
    }
    members = {member: text.encode() if isinstance(text, str) else text for member, text in members.items()}
    record = "".join(record_row(*member) for member in members.items()) + f"{stem}.dist-info/RECORD,,\n"
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{stem}-{tag}.whl", "w") as archive:
        for member, content in (members | {f"{stem}.dist-info/RECORD": record}).items():
            archive.writestr(zipfile.ZipInfo(member), content)
    return path


@functools.cache
def library(name, source, *needed):
    """Its bytes. It needs the named libraries, and looks for them beside itself."""
    with tempfile.TemporaryDirectory() as text:
        folder = Path(text)
        for each in needed:
            (folder / each).write_bytes(library(each, ""))
        flags = ["-nostdlib", f"-Wl,-soname,{name},--no-as-needed,-rpath,$ORIGIN", *(folder / each for each in needed)]
        return compile_library(folder, source, *flags, name=name).read_bytes()


def extension_library(symbol="old", *needed):
    source = f'namespace c10 {{ int {symbol}(); }} extern "C" int answer() {{ return c10::{symbol}(); }}'
    return library("_C.so", source, "libc10.so", *needed)


def torch_files(version, cuda=None):
    return {
        "torch/__init__.py": LOADS_ITS_LIBRARIES,
        "torch/version.py": f"__version__ = {version!r}\ncuda = {cuda!r}\n",
        "torch/include/ATen/ATen.h": "namespace c10 { int old(); }\n",
        "torch/lib/libc10.so": library("libc10.so", "namespace c10 { int old() { return 42; } int __cxx11; }"),
        "torch/lib/libtorch_python.so": library("libtorch_python.so", "", "libc10.so"),
    }
