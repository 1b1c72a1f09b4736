import subprocess
import sys
import zlib

import pytest
from checkout import LOCKS

from build_tools.audit import fatbin
from build_tools.audit.check import check_wheel
from build_tools.descriptions.target import Architecture
from build_tools.fetch.index import list_files
from build_tools.fetch.store import Store
from build_tools.fetch.unpacked import unpack_nccl
from build_tools.making.host import describe_host
from build_tools.native.prune import prune
from build_tools.support.files import chunks

pytestmark = pytest.mark.slow


def published(project, version, abi):
    files = (file for file in list_files(project) if str(file.version) == version and file.is_linux_wheel("x86_64"))
    return Store().download(next(file for file in files if abi in file.filename and "manylinux" in file.filename))


def test_xformers_needs_the_cuda_12_runtime():
    report = check_wheel(published("xformers", "0.0.35", "none"))
    assert report.passed
    assert report.missing_libraries["libcudart.so.12"] == ["xformers/_C.so"]
    assert report.cuda_major == {"xformers/_C.so": 12}
    assert report.embedded_architectures == {"xformers/_C.so": report.declared_architectures}
    assert str(report.declared_architectures) == "7.5 8.0 9.0a PTX 8.0"
    assert not report.unstable_torch_symbols


def test_torchvision_uses_the_unstable_abi_and_leaks_its_rpath():
    report = check_wheel(published("torchvision", "0.24.1", "cp311"))
    assert "torchvision/_C.so" in report.unstable_torch_symbols
    assert {finding.check for finding in report.findings} == {"torch-abi", "rpath", "build-path"}


def test_weak_symbol_does_not_raise_the_tag():
    assert check_wheel(published("safetensors", "0.8.0", "abi3")).real_tag == "manylinux_2_17_x86_64"


def test_nccl_pruned_for_the_default_wheel_is_small_and_still_loads(tmp_path):
    library = unpack_nccl(Store(), LOCKS.inputs().nccl)[0]
    pruned = tmp_path / "libnccl.so.2"
    assert prune(
        library, pruned, tuple(map(Architecture.parse, ["8.0", "9.0", "10.0", "12.0"]))
    ) == fatbin.machine_architectures(pruned)
    assert {"8.0", "9.0"} <= set(fatbin.machine_architectures(pruned)) < set(fatbin.machine_architectures(library))
    assert sum(len(zlib.compress(chunk, 1)) for chunk in chunks(pruned)) < 60_000_000

    script = "import ctypes as c, sys; v = c.c_int(); c.CDLL(sys.argv[1]).ncclGetVersion(c.byref(v)); print(v.value)"
    versions = [subprocess.check_output([sys.executable, "-c", script, path]) for path in (library, pruned)]
    assert int(versions[0]) == int(versions[1]) > 0


def test_a_newer_cuda_torchvision_will_not_load_beside_the_locked_torch():
    report = check_wheel(published("torchvision", "0.29.1", "cp311"), against=describe_host(sys.executable))
    assert any("requires torch>=2.14" in each.message for each in report.findings if each.severity == "error")
    if "without CUDA" in report.against["Its torch"]:
        assert {"libraries", "symbols", "cuda"} <= {each.check for each in report.findings if each.severity == "error"}
