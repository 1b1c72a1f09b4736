"""What a wheel's metadata says of licences, and how its readme reads on a package index."""

import json
import re
from email import message_from_bytes
from importlib.metadata import distribution

import pytest
from checkout import LOCKS, ROOT
from packaging.metadata import Metadata
from tiny_project import member

from build_tools.fetch.store import Store
from build_tools.making.wheel import third_party
from build_tools.making.wheel.readme import for_an_index

ALWAYS = {"LICENSE", "NOTICE", "PyTorch-LICENSE.txt", "libstdc++-LICENSE.txt"}
NVIDIA = {"NCCL-LICENSE.txt", "CUDA-EULA.txt", "CCCL-LICENSE.txt"}


@pytest.mark.parametrize(
    ("options", "files"), [((), ALWAYS), pytest.param(("pruned", "9.0"), ALWAYS | NVIDIA, marks=pytest.mark.slow)]
)
def test_metadata_files_and_sbom_agree_on_what_the_wheel_holds(project, options, files):
    project.write("README.md", (ROOT / "README.md").read_text())
    wheel = project.build(*options)
    metadata = Metadata.from_email(member(wheel, "/METADATA"))
    assert set(metadata.license_files) == files
    assert all(len(member(wheel, f"/licenses/{name}")) > 1000 for name in files)
    assert ("NVIDIA" in metadata.license_expression) == bool(options)
    bill = json.loads(member(wheel, ".cdx.json"))
    assert bill["metadata"]["component"]["licenses"][0]["expression"] == metadata.license_expression
    licensed = {each["name"]: each["licenses"][0]["expression"].split(" AND ") for each in bill["components"]}
    assert {"Apache-2.0"}.union(*licensed.values()) == set(metadata.license_expression.split(" AND "))
    assert ("cccl" in licensed) == bool(options)
    assert not re.findall(r"\]\((?!https?:)", message_from_bytes(member(wheel, "/METADATA")).get_payload())


def test_our_copy_of_torchs_licence_is_the_pinned_one():
    assert third_party.TORCH.text().decode() == distribution("torch").read_text("licenses/LICENSE")


@pytest.mark.slow
@pytest.mark.parametrize("group", ["cudart-12", "nvcc"])
def test_our_copy_of_cudas_licence_is_the_pinned_one(group):
    (runtime,) = (file for file in LOCKS.inputs().wheels(group) if "runtime" in file.name)
    assert third_party.CUDA_RUNTIME.text() == member(Store().fetch(runtime), "/License.txt")


@pytest.mark.parametrize(
    ("written", "with_address", "without"),
    [
        ("[a\nb](docs/a.md#c)", "[a\nb](https://h.invalid/r/blob/abc/docs/a.md#c)", "a\nb (`docs/a.md#c`)"),
        ("![a](./a.svg)", "![a](https://h.invalid/r/raw/abc/a.svg)", "a (`a.svg`)"),
        ("[`a`](a) `[b](c)`", "[`a`](https://h.invalid/r/blob/abc/a) `[b](c)`", "`a` (`a`) `[b](c)`"),
        ("[a]: b.md", "[a]: https://h.invalid/r/blob/abc/b.md", ""),
        *((same, same, same) for same in ("[a](https://b.invalid)", "[a](#b)", "```\nf[0](x)\n```")),
        *((same, same, same) for same in ("    f[0](x)", "$a[i][j](x)$", "[^1]: A footnote.")),
    ],
)
def test_a_relative_link_leads_to_the_commit_or_becomes_text(written, with_address, without):
    assert for_an_index(written, "README.md", {"Source": "https://h.invalid/r.git"}, "abc") == with_address
    assert for_an_index(written, "README.md", {}, "abc") == without
