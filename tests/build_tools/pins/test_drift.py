import json
import shutil
import subprocess

import pytest
from checkout import FIRST_RELEASE, LOCKS, PINS, ROOT

from build_tools.descriptions.derived import drift, require_no_drift, versions_json
from build_tools.descriptions.locks import parse_lock
from build_tools.descriptions.pins import pinned_version, read_pins
from build_tools.descriptions.project import Project
from build_tools.support.errors import ToolError, UsageError

RELEASES = (FIRST_RELEASE, "47dd41e")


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
    require_no_drift(PINS)
    for path in (ROOT / "versions.json", *(ROOT / "locks").iterdir(), *(ROOT / "build_tools/locks").iterdir()):
        assert "://" not in path.read_text()


def test_the_locks_agree_with_one_another_on_every_version():
    chosen = {}
    for text in (*map(LOCKS.text, PINS.settings.locks), LOCKS.tool.text("build")):
        versions = {}
        for locked in parse_lock(text):
            requirement = locked.requirement
            if not requirement.marker or requirement.marker.evaluate():
                versions[requirement.name] = pinned_version(requirement).removesuffix("+cpu")
        assert {name: chosen.setdefault(name, version) for name, version in versions.items()} == versions


def test_a_changed_pin_names_each_file_that_it_reaches(root):
    torch = read_pins(root)["torch"]
    edit(root / "pyproject.toml", f"torch=={torch}", "torch==9.9")
    found = list(drift(read_pins(root)))
    assert f"versions.json was made from torch=={torch}, where pyproject.toml now has torch==9.9" in found
    files = {line.split()[0] for line in found}
    assert {"locks/test-cpu.txt", "locks/inputs.json"} <= files
    assert "locks/build.txt" not in files


def test_edited_and_missing_files_are_named(root):
    edit(root / "locks/bot.txt", "sha256:", "sha256:0")
    (root / "versions.json").unlink()
    assert list(drift(read_pins(root))) == [
        "locks/bot.txt was edited after it was generated",
        "versions.json is missing",
    ]


def test_crlf_and_a_bom_are_no_drift(root):
    for path in (path for path in root.rglob("*") if path.is_file()):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    require_no_drift(read_pins(root))


def test_a_lock_that_is_no_longer_asked_for_is_drift(root):
    edit(root / "pyproject.toml", "\nmakers-cpu = ", "\n# ")
    with pytest.raises(ToolError, match=r"makers-cpu\.txt was made from a table that"):
        require_no_drift(read_pins(root))


@pytest.mark.parametrize("release", RELEASES)
def test_the_pins_and_locks_of_each_release_still_open(tmp_path, release):
    files = ["pyproject.toml", "versions.json", "locks", "engine/__init__.py"]
    if (archive := subprocess.run(["git", "archive", release, *files], cwd=ROOT, capture_output=True)).returncode:
        pytest.skip("this clone lacks that release")
    subprocess.run(["tar", "-x"], cwd=tmp_path, input=archive.stdout, check=True)
    project = Project.load(tmp_path)
    require_no_drift(project.pins)
    assert ([each.name for each in project.libraries], project.pins.settings.nccl) == (
        ["pinion_cpu", "pinion_cuda"],
        "full",
    )
    stored = json.loads((tmp_path / "locks/inputs.json").read_text())
    assert json.loads(project.locks.inputs_file().to_json()) == stored
    written, kept = (
        json.loads(text)["variable"]
        for text in (versions_json(project.pins, project.locks.inputs_file()), (tmp_path / "versions.json").read_text())
    )
    assert written.items() >= kept.items()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[project]", "[project", "not valid"),
        ('"torch==', '"torch=', "not valid"),
        ("[tool.pinion.conda]", "[tool.pinion.anaconda]", "unknown key 'anaconda'"),
        ("\nlint = ", "\nlinters = ", "lacks 'lint', which a lock is made from. Did you mean 'linters'"),
        (
            "\nlibrary-folder",
            "\nlibrary_folder",
            "tool.pinion has the unknown key 'library_folder'. Did you mean 'libr",
        ),
        ('\npython = "', '\npython = 3.10 # "', "tool.pinion.python must be a text in quotes"),
        ('\npython = "', '\npython = "3.99" # "', "one that the locks cover"),
        ('architectures = "', 'architectures = "hoper ', "In pyproject.toml's cuda-architectures"),
        ("\nredis = [", '\nredis = "redis==4" # [', "tool.pinion.conda.redis must be a list"),
        ("actionlint==", "actionlint>=", "must be a pin"),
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
    [
        (json.dumps({"format_version": 2}), "format version 2"),
        ("<<<<<<< HEAD", "nox -s pins"),
        ("[]", "must be a table"),
    ],
)
def test_a_newer_or_damaged_manifest_is_refused(root, text, message):
    (root / "locks/manifest.json").write_text(text)
    with pytest.raises(ToolError, match=message):
        require_no_drift(read_pins(root))
