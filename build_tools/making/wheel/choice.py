"""The wheel that a verb tests."""

import zipfile
from pathlib import Path

from build_tools.audit.declared import record_of
from build_tools.descriptions.project import Project
from build_tools.making.wheel.build import build_wheel, start_build
from build_tools.making.wheel.options import BuildOptions
from build_tools.making.wheel.source import identify
from build_tools.making.wheel.tree import read_tree


def current_wheel(project: Project, folder: Path, processor: str) -> Path:
    """An up-to-date build of the project in `folder`."""
    # Options leave no mark in a wheel's name, so a default build would replace one that was built with others.
    stem = project.stem(identify(project, read_tree(project)).version)
    wheels = filter(zipfile.is_zipfile, folder.glob(f"{stem}-*_{processor}.whl"))
    defaults = next((BuildOptions.of_record(record_of(wheel)) for wheel in wheels), None)
    options = BuildOptions.resolve(project, processor=processor, defaults=defaults)
    return build_wheel(start_build(project, options), folder)
