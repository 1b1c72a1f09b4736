"""Catches a damaged library before it is loaded. The dynamic loader meets a truncated one with a bus error."""

import struct
from pathlib import Path


def damage(path: Path) -> str | None:
    """What is wrong with the file, if its headers can tell."""
    size = path.stat().st_size
    with path.open("rb") as file:
        header = file.read(64)
        if len(header) < 64 or not header.startswith(b"\x7fELF\x02\x01"):
            return "it is not a 64-bit ELF library"
        segments_at, sections_at = struct.unpack_from("<QQ", header, 32)
        segment_size, segments, section_size, sections = struct.unpack_from("<4H", header, 54)
        needed = max(segments_at + segments * max(segment_size, 56), sections_at + sections * section_size)
        for index in range(segments if needed <= size else 0):
            file.seek(segments_at + index * segment_size)
            offset, length = struct.unpack("<8xQ16xQ", file.read(40))
            needed = max(needed, offset + length)
    return f"it is truncated to {size:,} of {needed:,} bytes" if needed > size else None
