"""A wheel on its way into an index, with the files that go beside it."""

import hashlib
import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

from packaging.metadata import parse_email
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from build_tools.audit.archive import DamagedMemberError, open_wheel
from build_tools.audit.declared import record_text
from build_tools.descriptions.record import RECORD_SUFFIX
from build_tools.shipping.index.channels import torch_requirement
from build_tools.shipping.index.listing import METADATA_SUFFIX, Entry, Hashes
from build_tools.shipping.provenance.bundle import BUNDLE_SUFFIX, bundle_path, read_bundle
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import atomic_write, copy, sha256_file

SBOM_SUFFIX = ".cdx.json"
# Ours comes first in an extension's wheel, whose own backend may have written one too.
_SBOMS = [rf"[^/]+\.dist-info/sboms/{name}\.cdx\.json" for name in ("pinion-build", "[^/]+")]


@dataclass(frozen=True)
class Upload:
    path: Path
    project: str
    entry: Entry
    companions: dict[str, bytes]  # by suffix

    @classmethod
    def read(cls, path: Path, added: datetime) -> "Upload":
        if not re.fullmatch(r"[\w.+!-]+", path.name, re.ASCII):
            raise UsageError(f"no installer would take {str(path)!a}, for its name. Add the wheel as it was built.")
        with open_wheel(path) as archive:
            try:
                project, version, _, _ = parse_wheel_filename(path.name)
                found = [each for each in archive.members if re.fullmatch(r"[^/]+\.dist-info/METADATA", each.filename)]
                if len(found) != 1:
                    raise ValueError(f"it has {len(found)} METADATA files")
                companions = {METADATA_SUFFIX: archive.read(found[0])}
                metadata = parse_email(companions[METADATA_SUFFIX])[0]
                stated = metadata.get("name", ""), metadata.get("version", "")
                if (canonicalize_name(stated[0], validate=True), Version(stated[1])) != (project, version):
                    raise ValueError(f"its METADATA is that of {' '.join(stated)}")
                if record := record_text(archive):
                    companions[RECORD_SUFFIX] = record[1]
                    if sbom := next(filter(None, map(archive.find, _SBOMS)), None):
                        companions[SBOM_SUFFIX] = archive.read(sbom)
            except (ValueError, DamagedMemberError) as error:
                raise UsageError(f"no installer would take {path}: {error}. Add the wheel as it was built.") from None
        sha256 = sha256_file(path)
        if (bundle := bundle_path(path)).is_file():
            if _is_of_other_bytes(path, sha256):
                raise UsageError(f"{bundle} is that of an earlier build. Attest the wheel again, or remove that file.")
            companions[BUNDLE_SUFFIX] = bundle.read_bytes()
        entry = Entry(
            filename=path.name,
            url=quote(path.name),  # A bucket reads a bare + as a space.
            hashes=Hashes(sha256),
            size=path.stat().st_size,
            core_metadata=Hashes(hashlib.sha256(companions[METADATA_SUFFIX]).hexdigest()),
            requires_python=metadata.get("requires_python"),
            upload_time=added.replace(microsecond=0),
            requires_torch=torch_requirement(metadata.get("requires_dist", [])),
        )
        return cls(path, project, entry, companions)

    def stage(self, folder: Path, staged: Path) -> None:
        """Write into `staged` what `folder` lacks of it."""
        name, sha256 = self.entry.filename, self.entry.hashes.sha256
        if is_new := not (folder / name).exists():
            copy(self.path, staged / name)
            if sha256_file(staged / name) != sha256:
                raise ToolError(f"{self.path} changed while it was being added. Add it again once its build has ended.")
        elif sha256_file(folder / name) != sha256:
            raise ToolError(f"{folder / name} is taken by other bytes. Nothing was added. Move that file away.")
        for suffix in (METADATA_SUFFIX, RECORD_SUFFIX, SBOM_SUFFIX, BUNDLE_SUFFIX):
            if is_new:  # They would be those of other bytes.
                (folder / f"{name}{suffix}").unlink(missing_ok=True)
            # Signing again gives other bytes, so the first attestation stays like any other file.
            if suffix in self.companions and not (folder / f"{name}{suffix}").exists():
                with atomic_write(staged / f"{name}{suffix}") as file:
                    file.write(self.companions[suffix])


def _is_of_other_bytes(wheel: Path, sha256: str) -> bool:
    """Once served, an attestation is never replaced. One of a kind that `verify` cannot read is passed on as it is."""
    try:
        return sha256.encode() not in read_bundle(wheel).payload
    except ToolError:
        return False
