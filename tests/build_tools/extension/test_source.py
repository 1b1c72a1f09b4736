"""Which files of a folder a build sees."""

import os

import pytest
from tiny_project import TinyProject

from build_tools.making.extension.source import fetch_source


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
