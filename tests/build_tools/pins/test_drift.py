import json
import shutil

import pytest
from checkout import LOCKS, ROOT

from build_tools.descriptions.derived import drift, require_no_drift
from build_tools.descriptions.locks import LOCK_GROUPS, PEER_LOCKS, parse_lock
from build_tools.descriptions.pins import pinned_version, read_pins
from build_tools.support.errors import ToolError, UsageError


@pytest.fixture
def root(tmp_path):
    shutil.copytree(ROOT / "locks", tmp_path / "locks")
    for name in ("pyproject.toml", "versions.json"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_the_committed_files_match_the_pins_and_hold_no_address():
    require_no_drift(ROOT)
    for path in (ROOT / "versions.json", *(ROOT / "locks").iterdir()):
        assert "://" not in path.read_text()


def test_the_locks_agree_with_one_another_on_every_version():
    chosen = {}
    for lock in LOCK_GROUPS.keys() - PEER_LOCKS.keys():
        versions = {}
        for locked in parse_lock(LOCKS.text(lock)):
            requirement = locked.requirement
            if not requirement.marker or requirement.marker.evaluate():
                versions[requirement.name] = pinned_version(requirement).removesuffix("+cpu")
        assert {name: chosen.setdefault(name, version) for name, version in versions.items()} == versions


def test_a_changed_pin_names_each_file_that_it_reaches(root):
    torch = read_pins(root)["torch"]
    edit(root / "pyproject.toml", f"torch=={torch}", "torch==9.9")
    found = list(drift(root))
    assert f"versions.json was made from torch=={torch}, where pyproject.toml now has torch==9.9" in found
    files = {line.split()[0] for line in found}
    assert {"locks/test-cpu.txt", "locks/inputs.json"} <= files
    assert "locks/build.txt" not in files


def test_edited_and_missing_files_are_named(root):
    edit(root / "locks/bot.txt", "sha256:", "sha256:0")
    (root / "versions.json").unlink()
    assert list(drift(root)) == ["locks/bot.txt was edited after it was generated", "versions.json is missing"]


def test_crlf_and_a_bom_are_no_drift(root):
    for path in (path for path in root.rglob("*") if path.is_file()):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    require_no_drift(root)


def test_a_peers_lock_is_needed_only_with_its_group(root):
    edit(root / "pyproject.toml", "\nmakers = ", "\nunlocked = ")
    assert "makers-cpu" not in read_pins(root).lock_names
    with pytest.raises(ToolError, match=r"makers-cpu\.txt was made from a group that"):
        require_no_drift(root)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[project]", "[project", "not valid"),
        ('"torch==', '"torch=', "not valid"),
        ("[tool.pinion.conda]", "[tool.pinion.anaconda]", "unknown key 'anaconda'"),
        ("[dependency-groups]", "[groups]", "lacks the key 'dependency-groups'"),
        ("\nlint = ", "\nlinters = ", "lacks 'lint'"),
        ("requires-python", "require-python", "project.requires-python must be set"),
        ('\nbuild = "', '\nbuilds = "', "tool.cibuildwheel.build must be set"),
        ('\npython = "', '\npython = 3.10 # "', "tool.pinion.python must be set to a text in quotes"),
        ('\npython = "', '\npython = "3.99" # "', "one that the locks cover"),
        ('architectures = "', 'architectures = "hoper ', "In pyproject.toml's cuda-architectures"),
        ("\nccache = [", '\nccache = "ccache==4" # [', "ccache must be a list"),
        ("nvidia-nvvm==", "nvidia-nvvm>=", "must be a pin"),
        ('"torch>=', '"torch>=2", # "', "torch>=X.Y"),
        ('"psutil",', '"psutil==1.0",', "pins psutil twice"),
    ],
)
def test_a_mistake_in_the_pins_is_named(root, old, new, message):
    edit(root / "pyproject.toml", old, new)
    with pytest.raises(UsageError, match=message):
        read_pins(root)


@pytest.mark.parametrize(
    ("text", "message"),
    [(json.dumps({"format_version": 2}), "format version 2"), ("<<<<<<< HEAD", "nox -s pins"), ("[]", "damaged")],
)
def test_a_newer_or_damaged_manifest_is_refused(root, text, message):
    (root / "locks/manifest.json").write_text(text)
    with pytest.raises(ToolError, match=message):
        require_no_drift(root)
