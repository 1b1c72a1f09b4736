"""A wheel's .dist-info and an sdist's PKG-INFO, from pyproject.toml. setuptools has no part in them."""

from dataclasses import replace
from pathlib import Path

from pyproject_metadata import ConfigurationError, StandardMetadata

from build_tools.descriptions.record import Record
from build_tools.making.wheel.archive import Member, small_member, write_wheel
from build_tools.making.wheel.readme import for_an_index
from build_tools.making.wheel.third_party import whole_expression, works_in
from build_tools.making.wheel.tree import Tree
from build_tools.support.errors import UsageError
from build_tools.support.files import atomic_write, read_text


def read_metadata(tree: Tree) -> StandardMetadata:
    project, source, licences = tree.project, tree.source, [Path(name) for name in _licence_files(tree)]
    table = {**project.pins.project, "version": source.version, "dynamic": []}
    try:
        metadata = StandardMetadata.from_pyproject({"project": table}, project.root)
    except (ConfigurationError, UnicodeDecodeError) as error:
        raise UsageError(f"the [project] table of pyproject.toml is not valid: {error}. Correct it.") from None
    if reserved := {"console_scripts", "gui_scripts"} & metadata.entrypoints.keys():
        raise UsageError(f"[project.entry-points.{min(reserved)}] is not allowed. Use scripts or gui-scripts.")
    held = {project.root / name for name in licences}
    ignored = [name for name in project.readme if name not in tree.files]
    ignored += [glob for glob in table.get("license-files", []) if held.isdisjoint(project.root.glob(glob))]
    if ignored:
        raise UsageError(f"git ignores {ignored[0]}, so no other clone could build this. Commit it.")
    if metadata.license_files is not None:  # It would list them in the file system's order, ignored ones too.
        metadata.license_files = licences
    if readme := metadata.readme:
        text = read_text(readme.file) if readme.file else readme.text
        if readme.content_type == "text/markdown":
            text = for_an_index(text, "".join(project.readme), metadata.urls, source.commit)
        metadata.readme = replace(readme, text=text)
    return metadata


def pack_wheel(
    tree: Tree, metadata: StandardMetadata, tag: str, members: dict[str, Member], notes: dict[str, bytes], out: Path
) -> Path:
    """A wheel of the members. Its .dist-info has these `notes`, beside what every wheel has there."""
    notes = notes | {
        "METADATA": bytes(metadata.as_rfc822()),
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: pinion\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
        **({"entry_points.txt": text} if (text := _entry_points(metadata)) else {}),
    }
    notes = {f"licenses/{name}": content for name, content in _licence_files(tree).items()} | notes
    members = members | {f"{tree.stem}.dist-info/{name}": small_member(content) for name, content in notes.items()}
    with atomic_write(wheel := out / f"{tree.stem}-{tag}.whl") as file:
        write_wheel(file, members, f"{tree.stem}.dist-info", tree.source.timestamp)
    return wheel


def with_bundled_licences(metadata: StandardMetadata, record: Record) -> StandardMetadata:
    if isinstance(metadata.license, str):
        metadata = replace(metadata, license=whole_expression(metadata.license, record))
    if metadata.license_files is not None:
        others = [Path(work.file) for work in works_in(record)]
        metadata = replace(metadata, license_files=[*metadata.license_files, *others])
    return metadata


def sdist_metadata(metadata: StandardMetadata) -> bytes:
    """PKG-INFO, which must say in which fields a wheel will differ from it."""
    fields = {"License-Expression": isinstance(metadata.license, str), "License-File": metadata.license_files}
    return bytes(replace(metadata, dynamic_metadata=[name for name, is_set in fields.items() if is_set]).as_rfc822())


def _licence_files(tree: Tree) -> dict[str, bytes]:
    root = tree.project.root
    found = {path.relative_to(root).as_posix() for glob in tree.project.licence_files for path in root.glob(glob)}
    return dict(sorted(tree.contents(found.__contains__).items()))


def _entry_points(metadata: StandardMetadata) -> bytes:
    groups = {"console_scripts": metadata.scripts, "gui_scripts": metadata.gui_scripts, **metadata.entrypoints}
    sections = [
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in sorted(entries.items()))
        for group, entries in sorted(groups.items())
        if entries
    ]
    return "\n".join(sections).encode()
