"""What a wheel says about its own build: our build record, or the architecture list that other projects save."""

import json
import re
from typing import Any

from build_tools.audit.archive import Archive, DamagedMemberError
from build_tools.audit.report import GpuCode
from build_tools.errors import UsageError

RECORD_MEMBER = "engine/lib/build_record.json"
RECORD_FORMAT_VERSION = 1
_MAX_NOTE_BYTES = 64 << 10
_ARCHITECTURE_LIST = re.compile(rb'"TORCH_CUDA_ARCH_LIST"\s*:\s*"([^"]*)"')


def build_record(archive: Archive) -> dict[str, Any] | None:
    """Our build record, if the wheel has one; UsageError if it is unreadable or of a newer format."""
    member = next((member for member in archive.members if member.filename == RECORD_MEMBER), None)
    if member is None:
        return None
    try:
        record: dict[str, Any] = json.loads(archive.read(member))
        if record["format_version"] > RECORD_FORMAT_VERSION:
            raise UsageError(
                f"{RECORD_MEMBER} has format {record['format_version']}, and this checkout reads up to "
                f"{RECORD_FORMAT_VERSION}. Use a checkout that is at least as new as the wheel."
            )
        cuda, nccl = record["cuda"], record["nccl"]
        texts = [record["version"]]
        if cuda is not None:
            texts += [*cuda["architectures"], cuda["ptx"]]
        if nccl is not None:
            texts += [*nccl["architectures"], nccl["mode"], nccl["file"], nccl["sha256"]]
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("a field that must be text is not")
    except (DamagedMemberError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise UsageError(f"{RECORD_MEMBER} is not a build record ({error!r}). Build the wheel again.") from None
    return record


def content_options(record: dict[str, Any]) -> tuple[str, str]:
    """The values of --nccl and --cuda-archs that the wheel was built with."""
    nccl, cuda = record["nccl"], record["cuda"]
    return nccl["mode"] if nccl else "none", " ".join(cuda["architectures"]) if cuda else "none"


def architectures(archive: Archive, record: dict[str, Any] | None) -> GpuCode | None:
    """The architectures that the wheel's own kernels claim, if it says."""
    if record is not None:
        cuda = record["cuda"]
        return GpuCode([], []) if cuda is None else GpuCode(list(cuda["architectures"]), [cuda["ptx"]])
    for member in archive.members:
        if member.filename.endswith(".json") and member.file_size <= _MAX_NOTE_BYTES:
            try:
                match = _ARCHITECTURE_LIST.search(archive.read(member))
            except DamagedMemberError:
                continue  # The scan reports it.
            if match and (entries := re.findall(r"([0-9]{1,2}\.[0-9][af]?)(\+PTX)?", match[1].decode("latin-1"))):
                machine_code = list(dict.fromkeys(name for name, _ in entries))
                return GpuCode(machine_code, [name for name, ptx in entries if ptx])
    return None
