"""Changing many files of a folder at once: all of them are written out of sight, and then moved into place."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from build_tools.support.files import move, walk

_UNFINISHED, _FINISHED = ".incoming", ".complete"


@contextmanager
def staging(root: Path) -> Iterator[Path]:
    """A folder whose files go to the same places under `root` if the block ends well. The caller holds a lock."""
    folder = root / _UNFINISHED
    try:
        folder.mkdir()
        yield folder
        folder.rename(root / _FINISHED)
    finally:
        settle(root)


def settle(root: Path) -> None:
    """Complete a change that was whole, and drop one that was not, as after a kill."""
    shutil.rmtree(root / _UNFINISHED, ignore_errors=True)
    if (folder := root / _FINISHED).is_dir():
        # Each page comes after the files that it names, and the pages that list projects come after theirs.
        for file in sorted(walk(folder), key=lambda file: (file.stem == "index", -len(file.parts))):
            move(file, root / file.relative_to(folder))
        shutil.rmtree(folder)
