"""The wheel's CycloneDX bill of materials, which depends on nothing but the build record."""

import json
import uuid
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from typing import Any

from cyclonedx.model import HashAlgorithm, HashType, Property
from cyclonedx.model.bom import Bom, BomMetaData
from cyclonedx.model.component import Component, ComponentType, Pedigree
from cyclonedx.model.license import DisjunctiveLicense, License, LicenseExpression
from cyclonedx.model.tool import ToolRepository
from cyclonedx.output.json import JsonV1Dot6
from packageurl import PackageURL

FILE_NAME = "pinion-engine.cdx.json"

_GCC = "gxx_impl_linux-64"
_NCCL = "nvidia-nccl-cu12"
_CUDA_RUNTIME = "nvidia-cuda-runtime"


def render(record: Mapping[str, Any]) -> bytes:
    """The document for `.dist-info/sboms/`: the code that is inside the wheel, and the compilers that made it."""
    wheel = _package("pinion-engine", record["version"], DisjunctiveLicense(id="Apache-2.0"))
    if record["commit"]:
        wheel.properties.add(Property(name="pinion:commit", value=record["commit"]))
        wheel.properties.add(Property(name="pinion:dirty", value=json.dumps(record["dirty"])))
    contents = list(_contents(record))
    bom = Bom(
        serial_number=uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(record, sort_keys=True)),
        metadata=BomMetaData(
            component=wheel,
            timestamp=datetime.fromtimestamp(record["source_date_epoch"], timezone.utc),
            tools=ToolRepository(components=_compilers(record)),
        ),
        components=contents,
    )
    bom.register_dependency(wheel, contents)
    document = json.loads(JsonV1Dot6(bom).output_as_string())
    return (json.dumps(document, indent=2, sort_keys=True) + "\n").encode()


def _contents(record: Mapping[str, Any]) -> Iterator[Component]:
    pins = record["pins"]
    if nccl := record["nccl"]:
        component = _package(_NCCL, nccl["version"], DisjunctiveLicense(id="BSD-3-Clause"))
        component.description = f"NCCL, bundled as engine/lib/{nccl['file']}"
        component.hashes.add(HashType(alg=HashAlgorithm.SHA_256, content=nccl["sha256"]))
        if nccl["mode"] == "pruned":
            component.pedigree = Pedigree(notes=f"Only the GPU code for {' '.join(nccl['architectures'])} is kept.")
        yield component
    # What the machine's own toolchain linked in has no version that the record could vouch for.
    if record["toolchain"]["kind"] != "pinned":
        return
    component = _package("torch", pins["torch"], DisjunctiveLicense(id="BSD-3-Clause"))
    component.description = "The inline code of torch's stable headers"
    yield component
    yield Component(
        name="libstdc++",
        version=pins[_GCC],
        bom_ref="libstdc++",
        description="Linked statically",
        licenses=[LicenseExpression("GPL-3.0-or-later WITH GCC-exception-3.1")],
    )
    if record["cuda"]:
        component = _package(_CUDA_RUNTIME, pins[_CUDA_RUNTIME], DisjunctiveLicense(name="NVIDIA CUDA Toolkit EULA"))
        component.description = "Linked statically"
        yield component


def _compilers(record: Mapping[str, Any]) -> Iterator[Component]:
    if record["toolchain"]["kind"] == "pinned":
        yield Component(name="gcc", version=record["pins"][_GCC], bom_ref="gcc", type=ComponentType.APPLICATION)
    if record["cuda"]:
        yield Component(name="nvcc", version=record["cuda"]["version"], bom_ref="nvcc", type=ComponentType.APPLICATION)


def _package(name: str, version: str, licence: License) -> Component:
    purl = PackageURL("pypi", name=name, version=version)
    return Component(name=name, version=version, purl=purl, bom_ref=str(purl), licenses=[licence])
