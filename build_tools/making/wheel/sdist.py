"""The source distribution: the same bytes from the same commit, and enough to build the same wheel."""

import io
import tarfile
from pathlib import Path

from zlib_ng import zlib_ng

from build_tools.descriptions.derived import require_no_drift
from build_tools.descriptions.project import Project
from build_tools.making.wheel.archive import LEVEL
from build_tools.making.wheel.checkout import File
from build_tools.making.wheel.inputs import require_pinned_writers
from build_tools.making.wheel.metadata import read_metadata, sdist_metadata
from build_tools.making.wheel.source import IDENTITY_FILE, identity_json, noted_files, require_release
from build_tools.making.wheel.tree import Tree, read_tree
from build_tools.support.files import explained_os_errors, write_files

_GZIP = 16 + zlib_ng.MAX_WBITS  # with a header that holds no name and no date


@explained_os_errors()
def build_sdist(project: Project, out: Path, *, release: bool = False) -> Path:
    """All that the wheel is made from, and every other tracked file."""
    tree = read_tree(project, noted_files(project.root))
    require_no_drift(project.pins)
    require_pinned_writers(project.pins)
    if release:
        require_release(tree.source)
    return pack_sdist(tree, out)


def pack_sdist(tree: Tree, out: Path) -> Path:
    note = identity_json(tree.source, tree.digest, tree.files).encode()
    notes = {"PKG-INFO": sdist_metadata(read_metadata(tree)), IDENTITY_FILE: note}
    files = {**tree.files, **{name: File(content, executable=False) for name, content in notes.items()}}
    stem, source, plain = tree.stem, tree.source, io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as archive:
        for name, file in sorted(files.items()):
            info = tarfile.TarInfo(f"{stem}/{name}")
            info.size, info.mtime, info.mode = len(file.content), source.timestamp, 0o755 if file.executable else 0o644
            archive.addfile(info, io.BytesIO(file.content))
    sdist = out.absolute() / f"{stem}.tar.gz"
    write_files({sdist: [zlib_ng.compress(plain.getvalue(), LEVEL, _GZIP)]})
    return sdist
