"""The packages that an environment has, read from their files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.utils import canonicalize_name


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    cuda_major: int | None

    def __str__(self) -> str:
        return f"torch {self.version}"


class Installed:
    def __init__(self, import_path: Sequence[str]) -> None:
        self.packages: dict[str, Distribution] = {}
        for package in distributions(path=list(import_path)):
            if name := next(iter(package.metadata.get_all("Name") or ()), None):
                self.packages.setdefault(canonicalize_name(name), package)
        self.torch = next(filter(None, (_torch(Path(entry, "torch")) for entry in import_path)), None)

    def version(self, name: str) -> str | None:
        package = self.packages.get(canonicalize_name(name))
        return package.version if package else None

    def libraries(self, without: str) -> dict[str, list[Path]]:
        """The shared libraries of all packages but one, by file name."""
        found: dict[str, list[Path]] = {}
        for name, package in self.packages.items():
            listed = "" if name == canonicalize_name(without) else package.read_text("RECORD") or ""
            for file in re.findall(r'(?m)^"?([^,\n]*\.so[.\d]*)"?,', listed):
                found.setdefault(Path(file).name, []).append(Path(str(package.locate_file(file))))
        return found


def _torch(folder: Path) -> Torch | None:
    if not (folder / "version.py").is_file():
        return None
    text = (folder / "version.py").read_text(encoding="utf-8", errors="replace")
    values = dict(re.findall(r"(?m)^(__version__|cuda)\b.*= *['\"](\d[^'\"]*)", text))
    cuda = values.get("cuda", "").partition(".")[0]
    return Torch(folder, values.get("__version__", "of an unknown version"), int(cuda) if cuda.isdecimal() else None)
