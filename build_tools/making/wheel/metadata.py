"""The distribution's core metadata and entry points, from pyproject.toml. setuptools has no part in them."""

from dataclasses import replace
from pathlib import Path

from pyproject_metadata import ConfigurationError, StandardMetadata

from build_tools.descriptions.project import Project
from build_tools.descriptions.record import Record, Source
from build_tools.making.wheel.readme import for_an_index
from build_tools.making.wheel.third_party import whole_expression, works_in
from build_tools.making.wheel.tree import Tree
from build_tools.support.errors import UsageError
from build_tools.support.files import read_text


def read_metadata(project: Project, tree: Tree, source: Source) -> StandardMetadata:
    table = {**project.pins.project, "version": source.version, "dynamic": []}
    try:
        metadata = StandardMetadata.from_pyproject({"project": table}, project.root)
    except (ConfigurationError, UnicodeDecodeError) as error:
        raise UsageError(f"the [project] table of pyproject.toml is not valid: {error}. Correct it.") from None
    if reserved := {"console_scripts", "gui_scripts"} & metadata.entrypoints.keys():
        raise UsageError(
            f"[project.entry-points.{min(reserved)}] is not allowed. Use [project.scripts] or gui-scripts."
        )
    licences = [project.root / name for name in licence_files(project, tree)]
    ignored = [name for name in project.readme if name not in tree.files]
    ignored += [glob for glob in table.get("license-files", []) if set(project.root.glob(glob)).isdisjoint(licences)]
    if ignored:
        raise UsageError(f"git ignores {ignored[0]}, so no other clone could build this. Commit it.")
    if metadata.license_files is not None:  # It would list them in the file system's order, ignored ones too.
        metadata.license_files = [Path(name) for name in licence_files(project, tree)]
    if readme := metadata.readme:
        text = read_text(readme.file) if readme.file else readme.text
        if readme.content_type == "text/markdown":
            text = for_an_index(text, "".join(project.readme), metadata.urls, source.commit)
        metadata.readme = replace(readme, text=text)
    return metadata


def information(project: Project, tree: Tree, metadata: StandardMetadata, tag: str) -> dict[str, bytes]:
    """The files of .dist-info that every wheel has, less its RECORD."""
    return {
        "METADATA": bytes(metadata.as_rfc822()),
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: pinion\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
        **({"entry_points.txt": text} if (text := _entry_points(metadata)) else {}),
        **{f"licenses/{name}": content for name, content in licence_files(project, tree).items()},
    }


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


def licence_files(project: Project, tree: Tree) -> dict[str, bytes]:
    found = {
        path.relative_to(project.root).as_posix() for glob in project.licence_files for path in project.root.glob(glob)
    }
    return dict(sorted(tree.contents(found.__contains__).items()))


def _entry_points(metadata: StandardMetadata) -> bytes:
    groups = {"console_scripts": metadata.scripts, "gui_scripts": metadata.gui_scripts, **metadata.entrypoints}
    sections = [
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in sorted(entries.items()))
        for group, entries in sorted(groups.items())
        if entries
    ]
    return "\n".join(sections).encode()
