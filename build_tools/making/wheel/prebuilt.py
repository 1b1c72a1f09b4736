"""Taking a checkout's libraries out of a wheel that was compiled from the same native inputs."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from build_tools.audit.archive import DamagedMemberError, open_wheel
from build_tools.audit.declared import record_of
from build_tools.descriptions.project import Project
from build_tools.descriptions.record import Record
from build_tools.fetch.store import Store
from build_tools.making.wheel.generated import finish_in_place
from build_tools.making.wheel.inputs import gather_inputs
from build_tools.making.wheel.lookup import find_wheel
from build_tools.making.wheel.options import BuildOptions
from build_tools.support import machine
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import atomic_write, expanded

PREBUILT_VARIABLE = "ENGINE_PREBUILT"

_COMPILE = "Name a wheel of this tree's native sources, or compile them: `nox -s develop` alone does."


def find_prebuilt(project: Project, source: str | Path) -> Path:
    """The wheel itself, or the newest on an index that was compiled from this tree's native inputs."""
    if str(source).endswith(".whl") and "://" not in str(source):
        return expanded(source)
    known: dict[tuple[BuildOptions, str | None], dict[str, str]] = {}

    def differences(record: Record) -> list[str]:
        key = _options(record, "it"), record.toolchain.get("host")
        if key not in known:
            known[key] = gather_inputs(project, *key).native
        return _differences(known[key], record.native_inputs)

    store = Store(offline=os.environ.get("ENGINE_OFFLINE") == "1")
    return find_wheel(str(source), project.name, differences, store)


def unpack_prebuilt(project: Project, wheel: Path) -> None:
    """Fill the checkout's lib/ folder. Nothing is fetched or compiled."""
    record = record_of(wheel)
    inputs = gather_inputs(project, _options(record, wheel.name), host=record.toolchain.get("host"))
    if differences := _differences(inputs.native, record.native_inputs):
        listed = "".join(f"\n  {line}" for line in differences)
        raise ToolError(f"{wheel.name} was compiled from other inputs than this tree's:{listed}\n{_COMPILE}")

    names = [library.file for library in inputs.plan.libraries]
    names += [f"libnccl.so.{inputs.locked.nccl.version}"] if record.nccl else []
    # No library is replaced until all have been read, or the old record would describe a mixture.
    with open_wheel(wheel) as archive, ExitStack() as stack:
        members = {member.filename: member for member in archive.members}
        for name in (f"{project.library_folder}/{name}" for name in names):
            if name not in members:
                raise ToolError(f"{wheel.name} lacks {name}. {_COMPILE}")
            try:
                stack.enter_context(atomic_write(project.root / project.package_root / name)).writelines(
                    archive.chunks(members[name])
                )
            except DamagedMemberError as error:
                raise ToolError(f"{name} in {wheel.name}: {error}. Get the wheel again.") from None
    finish_in_place(project, names, record.with_source(inputs.source))


def _options(record: Record, name: str) -> BuildOptions:
    if not (record.reproducible and record.native_inputs):
        raise UsageError(f"{name} does not record its native inputs, or had its machine's own compiler. {_COMPILE}")
    if record.target.processor != machine.processor():
        raise UsageError(f"{name} is for {record.target.processor}, and this is {machine.processor()}. {_COMPILE}")
    return BuildOptions.of_record(record)


def _differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    return [
        f"{name}: {'only in the wheel' if name not in ours else 'only here' if name not in theirs else 'changed'}"
        for name in sorted({*ours, *theirs})
        if ours.get(name) != theirs.get(name)
    ]
