"""What a wheel says about its own build: our build record, or the architecture list that other projects save."""

import re
from email import message_from_string
from email.message import Message
from pathlib import Path

from build_tools.audit.archive import Archive, DamagedMemberError, open_wheel
from build_tools.audit.report import GpuCode
from build_tools.descriptions.record import EXTENSION_FILE_NAME, FILE_NAME, Record
from build_tools.support.errors import UsageError

_MAX_NOTE_BYTES = 64 << 10
_ARCHITECTURE_LIST = re.compile(rb'"TORCH_CUDA_ARCH_LIST"\s*:\s*"([^"]*)"')


def record_text(archive: Archive) -> tuple[str, bytes] | None:
    """The name and content of our build record, if the wheel has one."""
    places = [rf"[^/]+\.dist-info/{EXTENSION_FILE_NAME}", rf"[^/]+/lib/{FILE_NAME}"]
    if metadata(archive, "WHEEL")["Generator"] == "pinion":  # whose project may keep its libraries in any folder
        places.append(rf".+/{FILE_NAME}")
    member = next(filter(None, map(archive.find, places)), None)
    try:
        return (member.filename, archive.read(member)) if member else None
    except DamagedMemberError as error:
        raise UsageError(f"the wheel's build record is damaged: {error}. Build the wheel again.") from None


def record_of(wheel: Path) -> Record:
    """The record of a wheel that must have one. UsageError if it is unreadable or of a newer format."""
    with open_wheel(wheel) as archive:
        if (stored := record_text(archive)) is None:
            raise UsageError(f"{wheel} has no build record. Name a wheel of build_wheel or of build_extension.")
    return Record.parse(stored[1], stored[0])


def metadata(archive: Archive, name: str = "METADATA") -> Message:
    """The headers of a file of .dist-info. There are none if it is missing or damaged, which the audit reports."""
    member = archive.find(rf"[^/]+\.dist-info/{name}")
    try:
        return message_from_string(archive.read(member).decode(errors="replace") if member else "")
    except DamagedMemberError:
        return Message()


def architectures(archive: Archive, record: Record | None) -> GpuCode | None:
    """The architectures that the wheel's own kernels claim, if it says."""
    if record is not None:
        return GpuCode(record.cuda.architectures, record.cuda.ptx.split()) if record.cuda else GpuCode([], [])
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
