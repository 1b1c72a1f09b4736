import json

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from sample_wheels import build_record

from build_tools.descriptions.record import Record
from build_tools.making.wheel import sbom

CUDA = {"version": "13.0.88", "architectures": ["9.0"], "ptx": "9.0"}
NCCL = {"mode": "pruned", "version": "2.18.3", "file": "libnccl.so.2.18.3", "sha256": "ab" * 32}
NCCL["architectures"] = ["9.0"]
PINS = {"torch": "2.13.0", "nvidia-nccl-cu13": "2.18.3"}
WITH_CUDA = {"kind": "pinned", "compiler": "gcc 14.4.0", "cuda_runtime": "nvidia-cuda-runtime 13.0.96"}
WITH_CUDA["cccl"] = "13.0.85"


def render(**changes):
    document = build_record(**changes)
    document["reproducible"] = document["toolchain"]["kind"] == "pinned"
    return sbom.render(Record.parse(json.dumps(document).encode(), "the sample"), "sample", "MIT")


@pytest.mark.parametrize(
    ("changes", "names"),
    [
        (
            {"cuda": CUDA, "nccl": NCCL, "toolchain": WITH_CUDA, "pins": PINS},
            {"libstdc++", "torch", "cccl", "nvidia-cuda-runtime", "nvidia-nccl-cu13"},
        ),
        ({"commit": "c" * 40, "version": "0.1.dev3+gccccccc"}, {"libstdc++", "torch"}),
        ({"toolchain": {"kind": "system"}}, set()),
    ],
)
def test_sbom_validates_and_lists_what_the_wheel_holds(changes, names):
    text = render(**changes).decode()
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    assert {component["name"] for component in json.loads(text).get("components", [])} == names


def test_pruned_nccl_is_listed_with_its_own_hash_and_as_changed():
    (nccl,) = json.loads(render(nccl=NCCL, toolchain={"kind": "system"}))["components"]
    assert (nccl["version"], nccl["hashes"][0]["content"]) == ("2.18.3", NCCL["sha256"])
    assert "9.0" in nccl["pedigree"]["notes"]


def test_sbom_depends_on_the_record_alone():
    first, again, other = (render(cuda=CUDA, nccl=NCCL, version=v) for v in ("1", "1", "2"))
    assert first == again
    assert json.loads(first)["serialNumber"] != json.loads(other)["serialNumber"]
    assert json.loads(first)["metadata"]["timestamp"] == "2023-11-14T22:13:20+00:00"
