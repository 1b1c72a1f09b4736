"""Which files of a folder a build sees, and patches for them."""

import os

import pytest
from tiny_project import TinyProject

from build_tools.making.extension.patches import apply_patches, read_patch
from build_tools.making.extension.source import fetch_source
from build_tools.support.errors import UsageError

PATCH = "--- a/a.cpp\n+++ b/a.cpp\n@@ -1,2 +1,2 @@\n-1\n+one\n 2\n@@ -4,2 +4,2 @@\n 4\n-5\n+five\n"


def copied(project, tmp_path):
    fetch_source(str(project.root), None, copy := tmp_path / "copy")
    return {str(path.relative_to(copy)) for path in copy.rglob("*.env")}


def repository(folder):
    project = TinyProject(folder)
    project.write("README", "")
    project.git("init", "--quiet")
    project.commit()
    return project


@pytest.mark.parametrize("place", ["alone", "repository", "inside one", "ignored by one", "unpacked sdist"])
def test_what_git_ignores_is_left_out(place, tmp_path, monkeypatch):
    (tmp_path / "everywhere").write_text("user.env\n")
    (tmp_path / "gitconfig").write_text(f"[core]\nexcludesFile = {tmp_path}/everywhere\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    project, wanted = TinyProject(tmp_path / "outer/project"), {"a/kept.env", "plain.env"}
    if place == "repository":
        repository(project.root).write(".git/info/exclude", "above.env\n")
    elif place.endswith("one"):
        repository(project.root.parent).write(".gitignore", "above.env\n" if place == "inside one" else "project/\n")
    wanted |= set() if place in ("repository", "inside one") else {"above.env"}
    project.write(".gitignore", "\ufeff[[:digit:]].env\r\n\\#*\r\nmade.env\r\n")
    project.write("a/.gitignore", "*.env\n!kept.env\n")
    for name in (
        *wanted,
        "above.env",
        "user.env",
        "7.env",
        "#.env",
        "made.env",
        "a/b/:c.env",
        os.fsdecode(b"a/\xff.env"),
    ):
        project.write(name, "")
    if place == "unpacked sdist":
        project.write("PKG-INFO", "")
        project.write("tiny.egg-info/SOURCES.txt", "made.env\n")
        wanted.add("made.env")
    assert copied(project, tmp_path) == wanted


def test_a_submodule_has_its_own_rules_and_a_tracked_file_stays(tmp_path):
    project, inner = repository(tmp_path / "project"), repository(tmp_path / "project/vendor")
    for each in (inner, project):
        each.write("data/tracked.env", "")
        each.commit()
        each.write(".git/info/exclude", "data/\n")
        each.write("data/secret.env", "")
    assert copied(project, tmp_path) == {"data/tracked.env", "vendor/data/tracked.env"}


def patched(tmp_path, patch):
    repository(tmp_path).write("source/a.cpp", "1\n2\n3\n4\n5\n")  # In a repository, git would pass over it.
    (tmp_path / "fix.patch").write_bytes(patch.encode())
    apply_patches([read_patch(tmp_path / "fix.patch")], tmp_path / "source")
    return (tmp_path / "source/a.cpp").read_bytes()


@pytest.mark.parametrize(
    "patch",
    [
        f"diff --git a/a.cpp b/a.cpp\n{PATCH}",
        PATCH.replace(" a/", " ").replace(" b/", " "),
        "\ufeff" + PATCH.replace("\n", "\r\n"),
        PATCH.rstrip(),
    ],
)
def test_a_patch_applies_however_it_was_saved(tmp_path, patch):
    assert patched(tmp_path, patch) == b"one\n2\n3\n4\nfive\n"


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        (PATCH.replace("-5", "-6"), r"hunk 2 of a.cpp \(@@ -4,2 \+4,2 @@\)"),
        (PATCH.replace("a.cpp", "b.cpp"), "b.cpp: No such file"),
        ("words\n", "No valid patches"),
    ],
)
def test_a_patch_that_does_not_apply_says_where(tmp_path, patch, message):
    with pytest.raises(UsageError, match=message):
        patched(tmp_path, patch)


def test_a_link_does_not_bring_in_an_ignored_file(tmp_path):
    project = TinyProject(tmp_path / "project")
    project.write(".gitignore", "private/\n")
    project.write("private/secret.env", "")
    (project.root / "link.env").symlink_to("private/secret.env")
    with pytest.raises(UsageError, match="which git ignores"):
        copied(project, tmp_path)
