"""The entry point through which `reproduce`, of this or any later release, rebuilds a wheel of this tree.

    python -m build_tools.rebuild RECORD        take the version that a build record names, and download its inputs
    python -m build_tools.rebuild RECORD OUT    build the wheel and the sdist into OUT, with the record's options

Both run in the root of a tree without .git, under a Python that has its locks/build.txt or pinion-build. These two
command lines never change.
Everything behind them may, since a tree only ever reads the records that it wrote.
"""

import os
import sys
from pathlib import Path

from build_tools import backend
from build_tools.descriptions.project import Project
from build_tools.descriptions.record import Record
from build_tools.making.wheel.inputs import BuildInputs
from build_tools.making.wheel.options import BuildOptions
from build_tools.making.wheel.source import IDENTITY_FILE, identity_json, noted_files
from build_tools.making.wheel.tree import read_tree
from build_tools.support.files import write_text


def main(record_file: str, out: str | None = None) -> None:
    record = Record.parse(Path(record_file).read_bytes(), record_file)
    options = BuildOptions.of_record(record)
    if out is None:
        project = Project.load(Path.cwd())
        # An exported commit has no note yet, and git tracked all that it holds.
        present = (str(path) for path in Path().rglob("*") if path.is_file() and path.parent.name != "__pycache__")
        tree = read_tree(project, noted_files(project.root) or list(present))
        write_text(project.root / IDENTITY_FILE, identity_json(record.source, tree.digest, tree.files))
        BuildInputs(project, options).fill_cache()
    else:
        os.environ.update(options.variables())
        backend.build_wheel(out)
        backend.build_sdist(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
