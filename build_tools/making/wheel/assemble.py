"""Putting the wheel together. Every route, from nox, pip or cibuildwheel, ends here."""

from functools import partial
from pathlib import Path

from build_tools.descriptions.record import FILE_NAME
from build_tools.making.wheel import sbom
from build_tools.making.wheel.archive import library_member, small_member, write_wheel
from build_tools.making.wheel.generated import generate
from build_tools.making.wheel.inputs import BuildInputs
from build_tools.making.wheel.metadata import information, read_metadata, with_bundled_licences
from build_tools.making.wheel.third_party import NCCL, works_in
from build_tools.native.toolchain import Toolchain
from build_tools.support import manifest
from build_tools.support.files import atomic_write
from build_tools.support.timing import Timings


def assemble_wheel(inputs: BuildInputs, folder: Path, timings: Timings) -> Path:
    project, tree, source = inputs.project, inputs.tree, inputs.source
    # Before the compilers run, since this is what checks the [project] table.
    metadata = read_metadata(project, tree, source)
    generated = generate(inputs, timings)
    stem, tag = project.stem(source.version), _tag(inputs.plan.toolchain)
    dist_info, wheel = f"{stem}.dist-info", folder / f"{stem}-{tag}.whl"

    with timings.phase("pack"):
        described = {
            **information(project, tree, with_bundled_licences(metadata, generated.record), tag),
            f"sboms/{project.name}.cdx.json": sbom.render(generated.record, project.name, metadata.license),
            **{f"licenses/{work.file}": work.text() for work in works_in(generated.record) if work is not NCCL},
        }
        libraries = {path.name: (manifest.sha256_of(path), partial(Path, path)) for path in generated.kernels}
        if nccl := generated.nccl:
            described[f"licenses/{NCCL.file}"] = nccl.license.read_bytes()
            libraries[nccl.record.file] = (nccl.record.sha256, partial(nccl.locate))
        packaged = {name: file for name, file in tree.files.items() if project.is_in_package(name)}
        members = {
            name.removeprefix(project.package_root): small_member(file.content, file.executable)
            for name, file in packaged.items()
        }
        members |= {f"{dist_info}/{name}": small_member(content) for name, content in described.items()}
        members[f"{project.library_folder}/{FILE_NAME}"] = small_member(generated.record.to_json().encode())
        for name, (sha256, locate) in libraries.items():
            members[f"{project.library_folder}/{name}"] = library_member(name, sha256, locate, inputs.store.cache)
        with atomic_write(wheel) as file:
            write_wheel(file, members, dist_info, source.timestamp)
    return wheel


def _tag(toolchain: Toolchain) -> str:
    # Only the pinned sysroot can promise an old glibc.
    if glibc := toolchain.record.get("glibc"):
        return f"py3-none-manylinux_{glibc.replace('.', '_')}_{toolchain.processor}"
    return f"py3-none-linux_{toolchain.processor}"
