"""Putting the wheel and its symbols together. Every route, from nox, pip or cibuildwheel, ends here."""

import io
from functools import partial
from pathlib import Path
from zipfile import ZipFile

from build_tools.audit.elf import Elf
from build_tools.descriptions.record import FILE_NAME
from build_tools.making.wheel import sbom
from build_tools.making.wheel.archive import library_member, small_member, write_zip
from build_tools.making.wheel.generated import generate
from build_tools.making.wheel.inputs import BuildInputs
from build_tools.making.wheel.metadata import pack_wheel, read_metadata, with_bundled_licences
from build_tools.making.wheel.third_party import NCCL, works_in
from build_tools.native.plan import SYMBOLS_SUFFIX
from build_tools.native.runner import compile_libraries
from build_tools.support import manifest
from build_tools.support.errors import ToolError
from build_tools.support.files import atomic_write
from build_tools.support.timing import Timings


def assemble_wheel(inputs: BuildInputs, folder: Path) -> Path:
    project, tree = inputs.project, inputs.tree
    metadata = read_metadata(tree)  # Before the compilers run, since this is what checks the [project] table.
    record, kernels, nccl = generate(inputs)
    with inputs.timings.phase("pack"):
        notes = {f"licenses/{work.file}": work.text() for work in works_in(record) if work is not NCCL}
        notes[f"sboms/{project.name}.cdx.json"] = sbom.render(record, project.name, metadata.license)
        libraries = {path.name: (manifest.sha256_of(path), partial(Path, path)) for path in kernels}
        if nccl:
            notes[f"licenses/{NCCL.file}"] = nccl.licence.read_bytes()
            libraries[nccl.record.file] = (nccl.record.sha256, partial(nccl.locate))
        members = {
            name.removeprefix(project.package_root): small_member(file.content, file.executable)
            for name, file in tree.files.items()
            if project.is_in_package(name)
        }
        members[f"{project.library_folder}/{FILE_NAME}"] = small_member(record.to_json().encode())
        for name, (sha256, locate) in libraries.items():
            members[f"{project.library_folder}/{name}"] = library_member(name, sha256, locate, inputs.store.cache)
        glibc = record.toolchain.get("glibc")  # Only the pinned sysroot can promise an old one.
        system = f"manylinux_{glibc.replace('.', '_')}" if glibc else "linux"
        tag = f"py3-none-{system}_{record.processor}"
        return pack_wheel(tree, with_bundled_licences(metadata, record), tag, members, notes, folder)


def build_symbols(inputs: BuildInputs, wheel: Path, out: Path) -> Path:
    """A file apart from the wheel, with which an address in a user's crash becomes a file and a line."""
    members = {}
    for library in compile_libraries(inputs.plan, inputs.store, Timings()):
        with ZipFile(wheel) as archive:
            shipped = archive.read(f"{inputs.project.library_folder}/{library.name}")
        symbols = Path(f"{library}{SYMBOLS_SUFFIX}").read_bytes()
        # The wheel may have been built in a container, or long ago.
        if Elf(io.BytesIO(shipped)).build_id != Elf(io.BytesIO(symbols)).build_id:
            raise ToolError(f"{library.name} in {wheel.name} is not what these sources give. Build the wheel again.")
        members[library.name + SYMBOLS_SUFFIX] = small_member(symbols)
    with atomic_write(target := out / f"{wheel.stem}.symbols.zip") as file:
        write_zip(file, members, inputs.tree.source.timestamp)
    return target
