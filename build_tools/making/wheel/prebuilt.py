"""Taking a checkout's libraries out of a wheel that was compiled from the same native inputs."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from build_tools.audit.archive import DamagedMemberError, open_wheel
from build_tools.audit.declared import record_of
from build_tools.descriptions.project import Project
from build_tools.descriptions.record import RECORD_SUFFIX, Record
from build_tools.fetch.http import Client, NotFoundError, local_path, redacted
from build_tools.fetch.index import list_files
from build_tools.fetch.store import Store
from build_tools.making.wheel.generated import place
from build_tools.making.wheel.inputs import BuildInputs
from build_tools.making.wheel.options import BuildOptions
from build_tools.support import machine
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError, how_to
from build_tools.support.files import expanded

PREBUILT_VARIABLE = "ENGINE_PREBUILT"
MAX_WHEELS = 1000

_COMPILE = f"Name a wheel of this tree's native sources, or compile them: {how_to('develop')} alone does."


def find_prebuilt(project: Project, source: str | Path) -> Path:
    """The wheel itself, or the newest on an index that was compiled from this tree's native inputs."""
    if str(source).endswith(".whl") and "://" not in str(source):
        return expanded(source)
    where, base = redacted(index := str(source)), index.rstrip("/").removesuffix("/simple")
    store, processor = Store(offline=os.environ.get("ENGINE_OFFLINE") == "1"), machine.processor()
    store.require_online([] if local_path(index) else [f"the index {where}"])
    client = Client(replace(store.client.settings, index_urls=[f"{base}/simple"], find_links=[]))
    files = [file for file in list_files(project.name, client) if file.is_linux_wheel(processor) and not file.yanked]
    if not files:
        cure = f"Name a folder of {how_to('index')}, or its URL."
        raise UsageError(f"{where} has no wheel of {project.name} for {processor}. {cure}")
    inputs_with, refusals = cache(partial(BuildInputs, project)), []
    for file in sorted(files, key=lambda file: file.version, reverse=True)[:MAX_WHEELS]:
        try:
            record = Record.parse(client.read(file.url + RECORD_SUFFIX), file.filename)
            found = _differences(inputs_with(_options(record, "it"), record.toolchain.get("host")), record)
        except (NotFoundError, FileNotFoundError):
            found = [f"the index has no build record beside it, as {how_to('index')} writes"]
        except UsageError as error:
            found = [str(error)]
        if not found:
            log.info("%s has this tree's native inputs.", file.filename)
            return store.download(file, client)
        refusals.append([f"The nearest is {file.filename}:", *found])
    nearest = "\n  ".join(sorted(refusals, key=len)[0])
    raise ToolError(
        f"none of the {len(refusals)} newest wheels on {where} has this tree's native inputs. {nearest}\n"
        f"Compile them: {how_to('develop')} alone does."
    )


def unpack_prebuilt(project: Project, wheel: Path) -> None:
    """Fill the checkout's lib/ folder. Nothing is fetched or compiled."""
    record = record_of(wheel)
    inputs = BuildInputs(project, _options(record, wheel.name), record.toolchain.get("host"))
    if listed := "".join(f"\n  {line}" for line in _differences(inputs, record)):
        raise ToolError(f"{wheel.name} was compiled from other inputs than this tree's:{listed}\n{_COMPILE}")
    names = [library.file for library in inputs.plan.libraries]
    names += [f"libnccl.so.{inputs.locked.nccl.version}"] if record.nccl else []

    def content(name: str) -> Iterator[bytes]:
        if not (members := [member for member in archive.members if member.filename == name]):
            raise ToolError(f"{wheel.name} lacks {name}. {_COMPILE}")
        try:
            yield from archive.chunks(members[-1])
        except DamagedMemberError as error:
            raise ToolError(f"{name} in {wheel.name}: {error}. Get the wheel again.") from None

    with open_wheel(wheel) as archive:
        libraries = {name: content(f"{project.library_folder}/{name}") for name in names}
        place(project, libraries, record.with_source(inputs.tree.source))


def _options(record: Record, name: str) -> BuildOptions:
    if not (record.reproducible and record.native_inputs):
        raise UsageError(f"{name} does not record its native inputs, or had its machine's own compiler. {_COMPILE}")
    if record.target.processor != machine.processor():
        raise UsageError(f"{name} is for {record.target.processor}, and this is {machine.processor()}. {_COMPILE}")
    return BuildOptions.of_record(record)


def _differences(inputs: BuildInputs, record: Record) -> list[str]:
    ours, theirs = inputs.native, record.native_inputs
    return [
        f"{name}: {'only in the wheel' if name not in ours else 'only here' if name not in theirs else 'changed'}"
        for name in sorted({*ours, *theirs})
        if ours.get(name) != theirs.get(name)
    ]
