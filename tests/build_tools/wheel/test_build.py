import hashlib
import os
import shutil
import subprocess
import zipfile
from dataclasses import replace

import pytest
from checkout import LOCKS, cache_at
from release_index import write_wheel
from tiny_project import CPU_ONLY, call, member, record

from build_tools.descriptions.derived import MANIFEST, manifest_json, sources
from build_tools.descriptions.pins import read_pins
from build_tools.fetch.store import Store
from build_tools.making.wheel.generated import bundled_nccl
from build_tools.making.wheel.options import BuildOptions
from build_tools.making.wheel.sdist import build_sdist
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import sha256_file
from build_tools.support.machine import processor


def test_the_verb_prints_a_working_wheel_with_its_record_and_checksum(project, tmp_path):
    result = project.run("build_wheel", *CPU_ONLY)
    (wheel,) = (project.root / "dist").glob("*.whl")
    assert result.stdout == f"{wheel}\n"
    assert wheel.name.endswith(f"-py3-none-manylinux_2_28_{processor()}.whl")
    assert call(wheel) == 42
    facts = record(wheel)
    assert (facts["commit"], facts["dirty"], facts["reproducible"]) == (project.git("rev-parse", "HEAD"), False, True)
    assert (facts["cuda"], facts["nccl"]) == (None, None)
    assert member(wheel, "licenses/NOTICE")
    assert b"CycloneDX" in member(wheel, ".cdx.json")
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=wheel.parent, check=True)


def test_an_unchanged_tree_keeps_its_wheel_and_a_damaged_wheel_is_replaced(project):
    wheel = project.build()
    content, inode = wheel.read_bytes(), wheel.stat().st_ino
    assert project.build().stat().st_ino == inode
    wheel.write_bytes(content[:-1] + b"x")
    assert project.build().read_bytes() == content


def test_other_options_or_another_date_are_not_taken_for_the_same_build(project, monkeypatch):
    def fingerprint(nccl, architectures="none", **options):
        return project.inputs(nccl, architectures, **options).fingerprint

    found = [fingerprint("none"), fingerprint("full"), fingerprint("none", "8.0"), fingerprint("none", "9.0")]
    found += [fingerprint("none", debug=True), fingerprint("none", "9.0a 10.0a"), fingerprint("none", "9.0 10.0")]
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1700000000")
    assert len({*found, fingerprint("none")}) == 8


def test_each_change_compiles_only_what_it_touches_and_equals_a_clean_build(project, clean_build, tmp_path):
    project.build()
    assert project.timings.compiled == ["csrc/cpu/answer.cpp", "csrc/cpu/where.cpp"]

    project.write("engine/more.py", "MORE = 1\n")
    assert member(project.build(), "engine/more.py") == b"MORE = 1\n"
    assert "compile" not in project.timings.seconds

    project.edit("csrc/cpu/where.cpp", "__FILE__", '"here"')
    project.build()
    assert project.timings.compiled == ["csrc/cpu/where.cpp"]

    # As when a backup is moved back: the same size, and a date older than the build's.
    project.edit("csrc/answer.h", "42", "43")
    os.utime(project.root / "csrc/answer.h", (1e9, 1e9))
    assert call(project.build()) == 43
    assert project.timings.compiled == ["csrc/cpu/answer.cpp"]

    (project.root / "csrc/cpu/where.cpp").unlink()
    (project.root / "engine/more.py").unlink()
    assert project.build().read_bytes() == clean_build(project)


def test_a_changed_flag_compiles_again(project, tmp_path):
    project.write(
        "csrc/answer.h", "#ifdef NDEBUG\nconstexpr int kAnswer = 1;\n#else\nconstexpr int kAnswer = 2;\n#endif\n"
    )
    assert call(project.build()) == 1
    project.edit("build_tools/native/plan.py", '"-DNDEBUG", ', "")
    project.run("build_wheel", *CPU_ONLY)
    assert call(*(project.root / "dist").glob("*.whl")) == 2


def test_a_changed_pin_compiles_again(project, clean_build, tmp_path):
    project.edit("csrc/answer.h", "42", "TORCH_TARGET_VERSION >> 48 & 0xFF")
    assert call(project.build()) == 10
    project.edit("pyproject.toml", "torch>=2.10", "torch>=2.11")
    pins = read_pins(project.root)
    project.write(MANIFEST, manifest_json(pins, {name: (project.root / name).read_text() for name in sources(pins)}))
    assert call(project.build()) == 11
    assert project.build().read_bytes() == clean_build(project)


def test_editors_litter_and_an_editable_install_stay_out_of_the_wheel(project):
    clean = project.build().read_bytes()
    for name in ("engine/cli.py~", "engine/.#cli.py", "engine/lib/build_record.json", "csrc/cpu/answer.cpp.orig"):
        project.write(name, "litter")
    assert project.build().read_bytes() == clean


def test_a_compile_error_is_shown_and_leaves_no_wheel(project):
    project.write("csrc/cpu/broken.cpp", "int broken(\n")
    result = project.run("build_wheel", *CPU_ONLY, status=1)
    assert "csrc/cpu/broken.cpp:1" in result.stderr
    assert not list((project.root / "dist").iterdir())


def test_a_wheel_that_fails_its_audit_is_not_delivered(project):
    project.edit("csrc/cpu/where.cpp", "__FILE__", f'"{project.root}/csrc/cpu/where.cpp"')
    with pytest.raises(ToolError, match="failed its audit"):
        project.build()
    assert not list((project.root / "dist").iterdir())


def test_a_library_that_looks_outside_the_wheel_fails_the_audit(project):
    project.edit("pyproject.toml", 'flags = ["-Wall"]', 'link-flags = ["-Wl,-rpath,opt/gcc/lib"]')
    with pytest.raises(ToolError, match=r"(?s)failed its audit.*opt/gcc/lib"):
        project.build()


def test_an_nccl_whose_library_is_not_the_pinned_one_is_refused(tmp_path):
    wheel = write_wheel(tmp_path, "nvidia-nccl-cu12", "1", {"libnccl.so.2": "another", "License.txt": ""})
    store, sha256 = Store(cache_at(tmp_path / "cache"), offline=True), sha256_file(wheel)
    store.cache.entry("downloads", sha256, lambda folder: shutil.copy(wheel, folder))
    locked = LOCKS.inputs()
    locked.wheels("nccl")[0] = replace(locked.nccl, sha256=sha256)
    with pytest.raises(ToolError, match="library does not match its pin"):
        bundled_nccl(BuildOptions("pinned", "full", ()), locked, store)


def test_drifted_pins_fail_the_wheel_and_the_sdist(project, tmp_path):
    project.edit("build_tools/pyproject.toml", "ccache==", "ccache==0.")
    with pytest.raises(ToolError, match=r"build_tools/locks/inputs\.json was made from ccache=="):
        project.build()
    with pytest.raises(ToolError, match="drifted"):
        build_sdist(project.load(), tmp_path)


def test_bad_metadata_is_refused_before_anything_is_compiled(project):
    project.edit("pyproject.toml", 'readme = "README.md"', 'readme = "READ.md"')
    with pytest.raises(UsageError, match=r"READ\.md"):
        project.build()
    assert not project.timings.compiled


@pytest.mark.slow
def test_cuda_code_and_the_unmodified_nccl_are_bundled(project):
    wheel = project.build("full", "sm_90, 8.0")
    locked, facts = LOCKS.inputs(), record(wheel)
    assert (facts["cuda"]["architectures"], facts["cuda"]["ptx"]) == (["8.0", "9.0"], "9.0")
    assert hashlib.sha256(member(wheel, facts["nccl"]["file"])).hexdigest() == locked.nccl_library_sha256
    assert facts["nccl"]["sha256"] == locked.nccl_library_sha256
    assert b"NVIDIA" in member(wheel, "NCCL-LICENSE.txt")

    project.edit("csrc/cuda/hidden.cu", "= 0", "= 1")
    wheel = project.build("pruned", "8.0 9.0")
    assert project.timings.compiled == ["csrc/cuda/hidden.cu"]
    assert (record(wheel)["nccl"]["mode"], record(wheel)["nccl"]["architectures"]) == ("pruned", ["8.0", "9.0"])
    assert wheel.stat().st_size < 100e6
    assert zipfile.ZipFile(wheel).testzip() is None


@pytest.mark.slow
def test_an_architecture_that_nvcc_lacks_is_refused_with_those_it_has(project):
    with pytest.raises(UsageError, match=r"cannot compile for 9\.9\. Choose from: 8\.0 8\.6"):
        project.build(architectures="9.9")
