"""A wheel's symbols, as a file apart from it. With them, an address in a user's crash becomes a file and a line."""

import io
from pathlib import Path
from zipfile import ZipFile

from build_tools.audit.elf import Elf
from build_tools.making.wheel.archive import small_member, write_zip
from build_tools.making.wheel.inputs import BuildInputs
from build_tools.native.libraries import compile_libraries
from build_tools.native.plan import SYMBOLS_SUFFIX
from build_tools.support.errors import ToolError
from build_tools.support.files import atomic_write
from build_tools.support.timing import Timings


def build_symbols(inputs: BuildInputs, wheel: Path, out: Path) -> Path:
    """The wheel may have been built in a container or long ago, so its build ids must be those of these symbols."""
    members = {}
    with ZipFile(wheel) as archive:
        for library in compile_libraries(inputs.plan, inputs.locked, inputs.store, Timings()):
            shipped = archive.read(f"{inputs.project.library_folder}/{library.name}")
            symbols = Path(f"{library}{SYMBOLS_SUFFIX}").read_bytes()
            if Elf(io.BytesIO(shipped)).build_id != Elf(io.BytesIO(symbols)).build_id:
                raise ToolError(
                    f"{library.name} in {wheel.name} is not what these sources give. Build the wheel again."
                )
            members[library.name + SYMBOLS_SUFFIX] = small_member(symbols)
    target = out / f"{wheel.stem}.symbols.zip"
    with atomic_write(target) as file:
        write_zip(file, members, inputs.source.timestamp)
    return target
