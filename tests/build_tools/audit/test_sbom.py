import json

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from sample_wheels import build_record

from build_tools.audit import sbom

CUDA = {"version": "13.0.88", "architectures": ["9.0"], "ptx": "9.0"}
NCCL = {"mode": "pruned", "version": "2.18.3", "file": "libnccl.so.2.18.3", "sha256": "ab" * 32}
NCCL["architectures"] = ["9.0"]


@pytest.mark.parametrize(
    ("changes", "names"),
    [
        ({"cuda": CUDA, "nccl": NCCL}, {"libstdc++", "torch", "nvidia-cuda-runtime", "nvidia-nccl-cu12"}),
        ({"commit": "c" * 40, "version": "0.1.dev3+gccccccc"}, {"libstdc++", "torch"}),
        ({"toolchain": {"kind": "system"}}, set()),
    ],
)
def test_sbom_validates_and_lists_what_the_wheel_holds(changes, names):
    text = sbom.render(build_record(**changes)).decode()
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    assert {component["name"] for component in json.loads(text).get("components", [])} == names


def test_pruned_nccl_is_listed_with_its_own_hash_and_as_changed():
    (nccl,) = json.loads(sbom.render(build_record(nccl=NCCL, toolchain={"kind": "system"})))["components"]
    assert (nccl["version"], nccl["hashes"][0]["content"]) == ("2.18.3", NCCL["sha256"])
    assert "9.0" in nccl["pedigree"]["notes"]


def test_sbom_depends_on_the_record_alone():
    first, again, other = (sbom.render(build_record(cuda=CUDA, nccl=NCCL, version=v)) for v in ("1", "1", "2"))
    assert first == again
    assert json.loads(first)["serialNumber"] != json.loads(other)["serialNumber"]
    assert json.loads(first)["metadata"]["timestamp"] == "2023-11-14T22:13:20+00:00"
