"""The source distribution: the same bytes from the same commit, and enough to build the same wheel."""

import io
import tarfile
from pathlib import Path

from zlib_ng import zlib_ng

from build_tools.files import ROOT, atomic_write, explained_os_errors, walk
from build_tools.pins.declared import read_pins
from build_tools.pins.derived import require_no_drift
from build_tools.wheel.archive import LEVEL
from build_tools.wheel.inputs import require_pinned_writers
from build_tools.wheel.metadata import core_metadata, distribution_stem
from build_tools.wheel.source import IDENTITY_FILE, identify, identity_json, tracked_files
from build_tools.wheel.tree import read_tree

_GZIP = 16 + zlib_ng.MAX_WBITS  # with a header that holds no name and no date
# Beyond what the wheel is made from.
_EXTRAS = (
    *(".gitignore", "CONTRIBUTING.md", "noxfile.py"),
    *(".buildkite", ".ci", ".github", "benchmarks", "docker", "docs", "tests"),
)


@explained_os_errors()
def build_sdist(out: Path, root: Path = ROOT) -> Path:
    pins = read_pins(root)
    require_no_drift(root)
    require_pinned_writers(pins)
    tree = read_tree(root)
    source = identify(root, tree)
    contents = {
        **{name: (root / name).read_bytes().replace(b"\r\n", b"\n") for name in _extras(root)},
        **tree,
        "PKG-INFO": core_metadata(pins, source.version, root),
        IDENTITY_FILE: identity_json(source, tree).encode(),
    }
    stem = distribution_stem(pins, source.version)
    plain = io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as archive:
        for name, content in sorted(contents.items()):
            info = tarfile.TarInfo(f"{stem}/{name}")
            info.size, info.mtime = len(content), source.timestamp
            info.mode = 0o755 if content.startswith(b"#!") else 0o644
            archive.addfile(info, io.BytesIO(content))
    sdist = out.absolute() / f"{stem}.tar.gz"
    with atomic_write(sdist) as file:
        file.write(zlib_ng.compress(plain.getvalue(), LEVEL, _GZIP))
    return sdist


def _extras(root: Path) -> list[str]:
    paths = [path for name in _EXTRAS for path in (walk(root / name) if (root / name).is_dir() else [root / name])]
    names = [path.relative_to(root).as_posix() for path in paths if path.is_file()]
    return sorted(tracked_files(root).intersection(names)) if (root / ".git").exists() else names
