"""The record: what a wheel says of how it was made, from declared libraries or by a project's own backend.

All that is done with a wheel afterwards reads this one type. A key that the first release did not write has a default.
"""

from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Annotated, Any, Literal

from msgspec import Meta

from build_tools.descriptions.extension import Extension
from build_tools.descriptions.migration import migrated_record
from build_tools.descriptions.target import X86, Architecture, Target
from build_tools.support.files import to_json
from build_tools.support.typed import convert, parse_json

FILE_NAME = "build_record.json"  # beside the declared libraries
EXTENSION_FILE_NAME = "extension_record.json"  # in .dist-info, since the rest of that wheel is its backend's
RECORD_SUFFIX = ".record.json"  # of the copy that an index serves beside a wheel
FORMAT_VERSIONS = {FILE_NAME: 1, EXTENSION_FILE_NAME: 3}
SIZE_LIMIT = 100  # the public index's

Megabytes = Annotated[int, Meta(gt=0, description="a whole number of megabytes")]
_Commit = Annotated[str, Meta(pattern=r"^[0-9a-f]{40,64}\Z", description="a commit's hash")]


@dataclass(frozen=True)
class Source:
    version: str
    commit: str | None
    dirty: bool
    timestamp: int
    # Why this is no release, in words for the user. They are not stored.
    caveats: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Cuda:
    architectures: list[str]
    version: str | None = None  # nvcc's
    ptx: str = ""  # the architectures that also have PTX, with spaces between

    def __post_init__(self) -> None:
        for name in (*self.architectures, *self.ptx.split()):
            Architecture.parse(name)

    @classmethod
    def of(cls, target: Target) -> "Cuda | None":
        names = [str(architecture) for architecture in target.architectures]
        return cls(names, target.cuda, str(target.ptx)) if names else None


@dataclass(frozen=True, kw_only=True)
class Bundled:
    """Someone else's library, which lies beside the record."""

    mode: Literal["full", "pruned"]
    version: str = ""
    file: str
    sha256: str
    architectures: list[str]


@dataclass(frozen=True, kw_only=True)
class Record:
    tool: str = ""  # the release of pinion-build that made the wheel
    version: str = ""
    commit: _Commit | None = None
    dirty: bool = False
    source_date_epoch: int = 0
    processor: str = X86
    cuda: Cuda | None
    reproducible: bool = False
    debug: bool = False
    toolchain: dict[str, str] = field(default_factory=dict)
    pins: dict[str, str] = field(default_factory=dict)
    torch_minimum: str = ""
    torch_headers_sha256: str = ""
    nccl: Bundled | None = None
    size_limit: Megabytes = SIZE_LIMIT  # that the project allows the wheel
    compiled_against: dict[str, str] = field(default_factory=dict)  # the release of each wheel that a library names
    native_inputs: dict[str, str] = field(default_factory=dict)  # a hash of each thing that the libraries are made from
    sources: dict[str, list[str]] = field(default_factory=dict)  # that each library was linked from
    extension: Extension | None = None  # Its keys are stored among the others.

    @classmethod
    def of_extension(cls, extension: Extension, version: str, timestamp: int, tool: str) -> "Record":
        versions = {file.name.partition("_linux-")[0]: file.version for file in chain(*extension.compilers.values())}
        nvcc = versions.get("cuda-nvcc-impl") or versions.get("nvidia-cuda-nvcc") or extension.cuda
        choices, cccl = extension.choices, [version for name, version in versions.items() if "cuda-cccl" in name]
        toolchain = {"kind": "pinned", "host": extension.processor, "compiler": f"gcc {versions.get('gxx_impl')}"}
        machine_code = choices.architectures if extension.machine_code is None else extension.machine_code
        ptx = choices.ptx if extension.ptx is None else extension.ptx
        return cls(
            tool=tool,
            version=version,
            commit=extension.origin.commit or None,
            source_date_epoch=timestamp,
            processor=extension.processor,
            cuda=Cuda(machine_code, nvcc, " ".join(ptx)) if extension.cuda else None,
            reproducible=True,
            toolchain=toolchain | ({"cccl": cccl[0]} if cccl and extension.cuda else {}),
            pins={file.name: file.version for file in extension.requirements} | {"torch": extension.torch_version},
            extension=extension,
        )

    @classmethod
    def parse(cls, text: bytes, where: str) -> "Record":
        """Raises UsageError if it is unreadable, or of a newer format."""
        cure = "Get the wheel again, or build it again."
        is_extension = "origin" in parse_json(text, dict[str, Any], where, cure)
        newest = FORMAT_VERSIONS[EXTENSION_FILE_NAME if is_extension else FILE_NAME]
        document = parse_json(text, dict[str, Any], where, cure, newest)
        if not is_extension:
            return convert(migrated_record(document), cls, where, cure)
        stated = convert(document | {"cuda": None}, cls, where, cure)  # Here "cuda" is the extension's own key.
        extension = convert(document, Extension, where, cure)
        return cls.of_extension(extension, stated.version, stated.source_date_epoch, stated.tool)

    def with_source(self, source: Source) -> "Record":
        named = replace(self, version=source.version, source_date_epoch=source.timestamp)
        return replace(named, commit=source.commit, dirty=source.dirty)

    def to_json(self) -> str:
        document = asdict(self)
        extension = document.pop("extension") or {}
        return to_json(document | extension | {"format_version": FORMAT_VERSIONS[self.file_name]})

    @property
    def file_name(self) -> str:
        return EXTENSION_FILE_NAME if self.extension else FILE_NAME

    @property
    def source(self) -> Source:
        return Source(self.version, self.commit, self.dirty, self.source_date_epoch)

    @property
    def target(self) -> Target:
        cuda = self.cuda or Cuda([])
        return Target(self.processor, cuda.version, tuple(map(Architecture.parse, cuda.architectures)))

    @property
    def bundled(self) -> dict[str, Bundled]:
        return {"nccl": self.nccl} if self.nccl else {}

    @property
    def nccl_mode(self) -> str:
        return self.nccl.mode if self.nccl else "none"

    @property
    def options(self) -> dict[str, object]:
        """What the builder chose."""
        cuda = self.cuda or Cuda([])
        common: dict[str, object] = {"arch": self.processor, "cuda": cuda.version, "cudaArchs": cuda.architectures}
        if self.extension:
            return common | {"torch": self.extension.torch_version, "choices": asdict(self.extension.choices)}
        return common | {"nccl": self.nccl_mode, "debug": self.debug}

    @property
    def inputs(self) -> dict[str, dict[str, str]]:
        """What went into the wheel: for each name, its digests by their kind."""
        found = {"source": {"gitCommit": self.commit or ""}, "torch's headers": {"sha256": self.torch_headers_sha256}}
        found |= {name: {"pinionFingerprint": value} for name, value in self.native_inputs.items()}
        found |= {library.file: {"sha256": library.sha256} for library in self.bundled.values()}
        if extension := self.extension:
            origin = extension.origin
            found[origin.sdist or "source files"] = {"sha256" if origin.sdist else "pinionFingerprint": origin.digest}
            found |= {file.filename: {"sha256": file.sha256} for file in extension.files}
        return {name: digest for name, digest in found.items() if all(digest.values())}
