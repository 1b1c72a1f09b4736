"""The wheel's CycloneDX bill of materials, made from its record."""

import json
import uuid
from collections.abc import Iterator
from datetime import datetime, timezone

from cyclonedx.model import HashAlgorithm, HashType, Property
from cyclonedx.model.bom import Bom, BomMetaData
from cyclonedx.model.component import Component, ComponentType, Pedigree
from cyclonedx.model.license import LicenseExpression
from cyclonedx.model.tool import ToolRepository
from cyclonedx.output.json import JsonV1Dot6
from packageurl import PackageURL

from build_tools.descriptions.record import Record
from build_tools.making.wheel.third_party import CCCL, CUDA_RUNTIME, LIBSTDCXX, NCCL, TORCH, whole_expression
from build_tools.support.files import to_json


def render(record: Record, name: str, licence: object = None) -> bytes:
    """The document for `.dist-info/sboms/`: the code that is inside the wheel, and the tools that made it."""
    source = record.source
    expression = whole_expression(licence, record) if isinstance(licence, str) else None
    wheel = _component(name, source.version, expression, None)
    if source.commit:
        wheel.properties.add(Property(name="pinion:commit", value=source.commit))
        wheel.properties.add(Property(name="pinion:dirty", value=json.dumps(source.dirty)))
    contents = list(_contents(record))
    bom = Bom(
        serial_number=uuid.uuid5(uuid.NAMESPACE_OID, record.to_json()),
        metadata=BomMetaData(
            component=wheel,
            timestamp=datetime.fromtimestamp(source.timestamp, timezone.utc),
            tools=ToolRepository(components=_tools(record)),
        ),
        components=contents,
    )
    bom.register_dependency(wheel, contents)
    return to_json(json.loads(JsonV1Dot6(bom).output_as_string())).encode()


def _contents(record: Record) -> Iterator[Component]:
    if nccl := record.nccl:
        name = next((name for name in record.pins if name.startswith("nvidia-nccl")), "nccl").partition(":")[0]
        component = _component(name, nccl.version, NCCL.expression, f"NCCL, bundled as {nccl.file}")
        component.hashes.add(HashType(alg=HashAlgorithm.SHA_256, content=nccl.sha256))
        if nccl.mode == "pruned":
            component.pedigree = Pedigree(notes=f"Only the GPU code for {' '.join(nccl.architectures)} is kept.")
        yield component
    for name, version in record.compiled_against.items():
        yield _component(name, version, None, "Compiled against")
    if runtime := record.toolchain.get("cuda_runtime"):
        name, version = runtime.split()
        yield _component(name, version, CUDA_RUNTIME.expression, "Linked statically")
    if headers := record.toolchain.get("cccl"):
        yield _component("cccl", headers, CCCL.expression, "The inline code of libcu++, Thrust and CUB", on_pypi=False)
    # What the machine's own toolchain linked in has no version that the record could vouch for.
    if record.reproducible:
        yield _component("torch", record.pins["torch"], TORCH.expression, "The inline code of torch's headers")
        yield _component("libstdc++", _gcc_version(record), LIBSTDCXX.expression, "Linked statically", on_pypi=False)


def _tools(record: Record) -> Iterator[Component]:
    gcc = record.reproducible and _gcc_version(record)
    for name, version in {"pinion-build": record.tool, "gcc": gcc, "nvcc": record.target.cuda}.items():
        if version:
            yield Component(name=name, version=version, bom_ref=name, type=ComponentType.APPLICATION)
    for file in record.extension.requirements if record.extension else ():
        yield _component(file.name, file.version, None, "A build requirement")


def _gcc_version(record: Record) -> str:
    return record.toolchain["compiler"].removeprefix("gcc ")


def _component(name: str, version: str, licence: str | None, about: str | None, *, on_pypi: bool = True) -> Component:
    purl = PackageURL("pypi", name=name, version=version) if on_pypi else None
    licences, reference = [LicenseExpression(licence)] if licence else [], str(purl or name)
    return Component(name=name, version=version, purl=purl, bom_ref=reference, licenses=licences, description=about)
