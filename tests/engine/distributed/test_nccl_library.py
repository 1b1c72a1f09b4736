import hashlib
import json
import logging
import os

import pytest
import torch
from nccl_releases import LEAKY, nccl_release

from engine.distributed import nccl_library
from engine.errors import InstallationError
from engine.installation import build_record

HOPPER, BLACKWELL = (9, 0), (10, 0)
SOME_LIBRARY = build_record.LIBRARY_DIR / "libpinion_cpu.so"


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for name in (*nccl_library.PATH_VARIABLES, "NCCL_CUMEM_ENABLE", "NCCL_NVLS_ENABLE"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    """Makes a library the bundled one."""

    def install(library, sha256=None):
        digest = sha256 or hashlib.sha256(library.read_bytes()).hexdigest()
        nccl = {"file": "libnccl.so.2.18.3", "sha256": digest, "architectures": ["8.0", "9.0"]}
        (tmp_path / "build_record.json").write_text(json.dumps(build_record.read().raw | {"nccl": nccl}))
        (tmp_path / nccl["file"]).symlink_to(library)
        monkeypatch.setattr(build_record, "LIBRARY_DIR", tmp_path)

    return install


@pytest.mark.parametrize("variable", nccl_library.PATH_VARIABLES)
@pytest.mark.parametrize(
    ("size", "message"),
    [(0, "not a 64-bit ELF"), (100, "truncated"), (20_000, "truncated"), (-1, "truncated"), (None, "cannot be read")],
)
def test_a_damaged_nccl_is_refused_before_it_is_loaded(tmp_path, monkeypatch, variable, size, message):
    if size is not None:
        (tmp_path / "libnccl.so.2").write_bytes(SOME_LIBRARY.read_bytes()[:size])
    monkeypatch.setenv(variable, str(tmp_path / "libnccl.so.2"))
    with pytest.raises(InstallationError, match=f"{message}.*Point {variable} at"):
        nccl_library.load(HOPPER)


def test_a_path_under_an_unknown_users_home_names_its_variable(monkeypatch):
    monkeypatch.setenv("ENGINE_NCCL_SO_PATH", "~lib/libnccl.so.2")
    with pytest.raises(InstallationError, match=r"cannot be read.*Point ENGINE_NCCL_SO_PATH at"):
        nccl_library.load(HOPPER)


def test_a_library_that_is_no_nccl_is_refused(monkeypatch):
    import numpy

    monkeypatch.setenv("ENGINE_NCCL_SO_PATH", numpy.random.mtrand.__file__)
    with pytest.raises(InstallationError, match="does not load as NCCL"):
        nccl_library.load(HOPPER)


def test_an_altered_bundled_nccl_is_an_error_and_not_passed_over(bundle):
    bundle(SOME_LIBRARY, sha256="0" * 64)
    with pytest.raises(InstallationError, match=r"damaged \(sha256 .*Reinstall"):
        nccl_library.load(HOPPER)


def test_a_gpu_without_code_in_the_bundled_nccl_gets_torchs(bundle):
    bundle(SOME_LIBRARY)
    assert [candidate.eligible for candidate in nccl_library.candidates((8, 9))[:2]] == [False, True]
    _, bundled, torchs = nccl_library.candidates(BLACKWELL)
    assert not bundled.eligible
    assert "not for this GPU (10.0)" in bundled.reason
    if torch.version.cuda:
        assert nccl_library.load(BLACKWELL).path == torchs.path
    else:
        with pytest.raises(InstallationError, match=r"No NCCL found: .*not for this GPU.*has no NCCL"):
            nccl_library.load(BLACKWELL)


@pytest.mark.slow
def test_the_variable_beats_the_bundled_nccl_and_a_leaky_release_is_guarded(bundle, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "engine")
    bundle(nccl_release("2.18.3"))
    assert nccl_library.load(HOPPER).release == "2.18.3"
    assert "NCCL_CUMEM_ENABLE" not in os.environ

    monkeypatch.setenv("ENGINE_NCCL_SO_PATH", str(nccl_release(LEAKY)))
    assert nccl_library.load(HOPPER).release == LEAKY
    assert os.environ["NCCL_CUMEM_ENABLE"] == "0"

    monkeypatch.setenv("NCCL_CUMEM_ENABLE", "")
    nccl_library.load(HOPPER)
    assert os.environ["NCCL_CUMEM_ENABLE"] == ""

    bundled, guarded, left_alone = (r.message for r in caplog.records if r.name == nccl_library.__name__)
    assert "covers this GPU (9.0)" in bundled
    assert "ENGINE_NCCL_SO_PATH is set. Set NCCL_CUMEM_ENABLE=0" in guarded
    assert left_alone.endswith("ENGINE_NCCL_SO_PATH is set.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "several_machines", "given", "expected"),
    [("2.18.3", True, None, "0"), ("2.18.3", False, None, None), ("2.18.3", True, "1", "1"), (LEAKY, True, None, None)],
)
def test_nvls_is_off_where_it_can_crash(monkeypatch, caplog, release, several_machines, given, expected):
    caplog.set_level(logging.INFO, "engine")
    monkeypatch.setenv("ENGINE_NCCL_SO_PATH", str(nccl_release(release)))
    if given:
        monkeypatch.setenv("NCCL_NVLS_ENABLE", given)
    nccl_library.load(HOPPER, several_machines=several_machines)
    assert os.environ.get("NCCL_NVLS_ENABLE") == expected
    assert ("Set NCCL_NVLS_ENABLE=0" in caplog.text) == (expected == "0")
