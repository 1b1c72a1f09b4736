"""Putting the wheel together. Every route, from nox, pip or cibuildwheel, ends here."""

import platform
from pathlib import Path

from build_tools.audit import sbom
from build_tools.audit.declared import RECORD_MEMBER
from build_tools.files import atomic_write, to_json
from build_tools.timing import Timings
from build_tools.wheel.archive import library_member, small_member, write_wheel
from build_tools.wheel.generated import generate
from build_tools.wheel.inputs import BuildInputs
from build_tools.wheel.metadata import core_metadata, distribution_stem, entry_points
from build_tools.wheel.tree import GENERATED, under


def assemble_wheel(inputs: BuildInputs, folder: Path, timings: Timings) -> Path:
    # Before the compilers run, since this is what checks the [project] table.
    metadata = core_metadata(inputs.pins, inputs.source.version, inputs.root)
    generated = generate(inputs, timings)
    stem = distribution_stem(inputs.pins, inputs.source.version)
    dist_info, tag = f"{stem}.dist-info", _tag(inputs)
    wheel = folder / f"{stem}-{tag}.whl"

    with timings.phase("pack"):
        information = {
            "METADATA": metadata,
            "WHEEL": f"Wheel-Version: 1.0\nGenerator: pinion\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
            "entry_points.txt": entry_points(inputs.pins),
            f"sboms/{sbom.FILE_NAME}": sbom.render(generated.record),
            **{f"licenses/{name}": inputs.tree[name] for name in ("LICENSE", "NOTICE")},
        }
        if generated.nccl_license:
            information["licenses/NCCL-LICENSE.txt"] = generated.nccl_license.read_bytes()
        contents = {
            **under("engine", inputs.tree),
            RECORD_MEMBER: to_json(generated.record).encode(),
            **{f"{dist_info}/{name}": content for name, content in information.items()},
        }
        members = {name: small_member(content) for name, content in contents.items()}
        for name, library in generated.libraries.items():
            members[GENERATED + name] = library_member(library, inputs.store.cache)
        with atomic_write(wheel) as file:
            write_wheel(file, members, dist_info, inputs.source.timestamp)
    return wheel


def _tag(inputs: BuildInputs) -> str:
    # Only the pinned sysroot can promise an old glibc.
    if glibc := inputs.toolchain.record.get("glibc"):
        return f"py3-none-manylinux_{glibc.replace('.', '_')}_x86_64"
    return f"py3-none-linux_{platform.machine()}"
