"""The build record: what a wheel says of how it was made. It is JSON, beside the wheel's libraries."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from build_tools.descriptions.target import X86, Architecture, Target
from build_tools.support.errors import UsageError
from build_tools.support.files import to_json

T = TypeVar("T")

FILE_NAME = "build_record.json"
RECORD_SUFFIX = ".record.json"  # of the copy that an index serves beside a wheel
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Source:
    version: str
    commit: str | None
    dirty: bool
    timestamp: int
    # Why this is no release, in words for the user. They are not stored.
    caveats: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class NcclRecord:
    mode: str
    version: str
    file: str
    sha256: str
    architectures: list[str]


@dataclass(frozen=True)
class BuildRecord:
    source: Source
    target: Target
    reproducible: bool
    debug: bool
    toolchain: Mapping[str, str]
    pins: Mapping[str, str]
    torch_minimum: str
    torch_headers_sha256: str
    nccl: NcclRecord | None
    # A hash of each thing that the libraries were made from, by its name. The first release wrote none.
    native_inputs: Mapping[str, str]
    sources: Mapping[str, list[str]]  # that each library was linked from; likewise

    @property
    def nccl_mode(self) -> str:
        return self.nccl.mode if self.nccl else "none"

    def to_json(self) -> str:
        source, target, cuda = self.source, self.target, None
        if names := [str(architecture) for architecture in target.architectures]:
            cuda = {"version": target.cuda, "architectures": names, "ptx": str(target.ptx)}
        document = asdict(self) | {"format_version": FORMAT_VERSION, "processor": target.processor, "cuda": cuda}
        document |= {"version": source.version, "commit": source.commit, "dirty": source.dirty}
        del document["source"], document["target"]
        return to_json(document | {"source_date_epoch": source.timestamp})

    @classmethod
    def parse(cls, text: bytes, where: str) -> "BuildRecord":
        """Raises UsageError if it is unreadable, or of a newer format."""
        try:
            document = json.loads(text)
            if document["format_version"] > FORMAT_VERSION:
                raise UsageError(
                    f"{where} has format {document['format_version']}, and this checkout reads up to "
                    f"{FORMAT_VERSION}. Use a checkout that is at least as new as the wheel."
                )
            return _record(document)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise UsageError(f"{where} is not a build record ({error!r}). Build the wheel again.") from None


def _record(document: dict[str, Any]) -> BuildRecord:
    def get(name: str, default: T) -> T:
        return _typed(document.get(name, default), type(default))

    def texts(name: str) -> dict[str, str]:
        return {key: _typed(value, str) for key, value in document.get(name, {}).items()}

    cuda, nccl = document["cuda"], document["nccl"]
    source = Source(
        version=_typed(document["version"], str),
        commit=_text_or_none(document.get("commit")),
        dirty=get("dirty", False),
        timestamp=_typed(document["source_date_epoch"], int),
    )
    target = Target(get("processor", X86))
    if cuda is not None:
        architectures = tuple(map(Architecture.parse, cuda["architectures"]))
        target = Target(target.processor, _text_or_none(cuda.get("version")), architectures)
    if nccl is not None:
        named = {name: _typed(nccl[name], str) for name in ("mode", "file", "sha256")}
        named["version"] = _typed(nccl.get("version", ""), str)
        nccl = NcclRecord(**named, architectures=[_typed(name, str) for name in nccl["architectures"]])
    return BuildRecord(
        source=source,
        target=target,
        reproducible=get("reproducible", False),
        debug=get("debug", False),
        toolchain=texts("toolchain"),
        pins=texts("pins"),
        torch_minimum=get("torch_minimum", ""),
        torch_headers_sha256=get("torch_headers_sha256", ""),
        nccl=nccl,
        native_inputs=texts("native_inputs"),
        sources=get("sources", {}),
    )


def _text_or_none(value: object) -> str | None:
    return None if value is None else _typed(value, str)


def _typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"a {kind.__name__} was expected in place of {str(value)[:40]}")
    return value
