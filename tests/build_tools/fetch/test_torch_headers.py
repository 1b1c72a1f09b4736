import io
import zipfile

import pytest
from checkout import LOCKS, cache_at

from build_tools.fetch.store import Store
from build_tools.fetch.torch_headers import cache_key, extract_headers, torch_headers, torch_wheels
from build_tools.support.errors import ToolError

CPU = "torch-2.0.0+cpu-cp311-cp311-manylinux_2_28_x86_64.whl"
CUDA = "torch-2.0.0-cp313-cp313-manylinux_2_28_x86_64.whl"
LIBRARY_SIZE = 8 << 20


def wheel(flavour, header="int stable;"):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("torch/include/torch/csrc/stable/tensor.h", header)
        archive.writestr("torch/include/torch/new/first.h", '#include "torch/new/second.h"\n#include <torch/absent.h>')
        archive.writestr("torch/include/torch/new/second.h", "#include <torch/new/first.h>\n#include <ATen/Config.h>")
        archive.writestr("torch/include/ATen/Config.h", flavour)
        archive.writestr("torch/lib/libtorch.so", bytes(LIBRARY_SIZE))
    return content.getvalue()


@pytest.fixture
def sha256(store, mirror, tmp_path):
    """As locked from the CUDA wheel."""
    mirror.publish(CUDA, wheel("cuda"))
    return extract_headers(store, torch_wheels(store, "2.0.0")[0], tmp_path / "locked")


def test_the_cpu_wheel_is_preferred_and_only_its_headers_are_transferred(store, mirror, sha256):
    cpu = mirror.publish(CPU, wheel("cpu"))
    include = torch_headers(store, "2.0.0", sha256)
    assert [path.name for path in include.rglob("*.h")] == ["tensor.h"]
    assert mirror.requests_for(cpu)
    assert mirror.bytes_sent < LIBRARY_SIZE / 8


def test_what_the_stable_headers_include_comes_with_them(store, mirror, tmp_path):
    mirror.publish(CPU, wheel("cpu", "#include <torch/new/first.h>"))
    extract_headers(store, torch_wheels(store, "2.0.0")[0], tmp_path / "headers")
    assert {path.name for path in (tmp_path / "headers").rglob("*.h")} == {"tensor.h", "first.h", "second.h"}


def test_a_mirror_without_ranges_sends_the_whole_wheel(store, mirror, sha256):
    mirror.serves_ranges = False
    assert (torch_headers(store, "2.0.0", sha256) / "torch/csrc/stable/tensor.h").is_file()


def test_a_cache_entry_with_other_headers_is_replaced(store, sha256):
    store.cache.entry("downloads", cache_key(sha256), lambda folder: None)
    assert (torch_headers(store, "2.0.0", sha256) / "torch/csrc/stable/tensor.h").is_file()


def test_altered_headers_are_never_used(store, mirror, sha256):
    mirror.publish(CPU, wheel("cpu", "int altered;"))
    assert (torch_headers(store, "2.0.0", sha256) / "torch/csrc/stable/tensor.h").read_text() == "int stable;"
    store.cache.prune(0)
    mirror.publish(CUDA, wheel("cuda", "int altered;"))
    with pytest.raises(ToolError, match=f"expected {sha256}"):
        torch_headers(store, "2.0.0", sha256)


@pytest.mark.slow
def test_every_real_wheel_of_the_pinned_torch_gives_the_locked_headers(tmp_path):
    store, locked = Store(cache_at(tmp_path / "cache")), LOCKS.inputs()
    wheels = torch_wheels(store, locked.torch.version)
    found = {extract_headers(store, wheel, tmp_path / str(index)) for index, wheel in enumerate(wheels)}
    assert found == {locked.torch.headers_sha256}
