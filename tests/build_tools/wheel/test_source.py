import json
import shutil

import pytest
from tiny_project import TinyProject

from build_tools.errors import UsageError
from build_tools.wheel.source import IDENTITY_FILE, identify, write_identity
from build_tools.wheel.tree import read_tree


def source(project):
    return identify(project.root, read_tree(project.root))


def assert_no_release(project, version, reason):
    found = source(project)
    assert found.version == version.format(commit=(found.commit or "")[:10])
    with pytest.raises(UsageError, match=reason):
        project.build(release=True)


def test_a_clean_tag_is_a_release(project):
    project.git("tag", "v1.2.3")
    assert project.build(release=True).name.startswith("pinion_engine-1.2.3-")


def test_only_tags_of_the_form_v_x_y_z_count(project):
    for tag in ("nightly", "1.0.0", "v2.0", "v2.0.0rc1", "v2.0.0.1", "kernels-v3.0.0"):
        project.git("tag", tag)
    assert_no_release(project, "0.0.0.dev0+g{commit}", "no vX.Y.Z tag")


def test_commits_after_a_tag_lead_toward_the_next_version(project):
    project.git("tag", "v1.2.3")
    project.commit()
    project.git("tag", "v9.9")
    assert_no_release(project, "1.2.4.dev1+g{commit}", "comes after the last")


@pytest.mark.parametrize("name", ["README.md", "engine/untracked.py"])
def test_an_edit_or_an_untracked_source_makes_the_tree_dirty(project, name):
    project.git("tag", "v1.2.3")
    project.write(name, "# new\n")
    assert_no_release(project, "1.2.3+g{commit}.dirty", "not committed")


def test_a_shallow_clone_builds_and_is_no_release(project, tmp_path):
    project.commit()
    project.git("tag", "v1.2.3")
    project.git("clone", "--quiet", "--depth=1", project.root.as_uri(), tmp_path / "shallow")
    assert_no_release(TinyProject(tmp_path / "shallow"), "1.2.3", "shallow")


def test_a_copy_without_git_takes_nothing_from_a_repository_around_it(project):
    project.git("tag", "v1.2.3")
    inner = project.copy(project.root.with_name("copy"))
    shutil.rmtree(inner.root / ".git")
    inner = TinyProject(inner.root.rename(project.root / "vendored"))
    assert_no_release(inner, "0.0.0.dev0+unknown", "no .git")
    assert "+unknown-" in inner.build().name


def test_a_newer_identity_file_is_refused(project):
    write_identity(project.root, source(project))
    shutil.rmtree(project.root / ".git")
    note = json.loads((project.root / IDENTITY_FILE).read_text())
    project.write(IDENTITY_FILE, json.dumps(note | {"format_version": 2}))
    with pytest.raises(UsageError, match="format version 2"):
        source(project)


def test_the_date_is_the_commits_unless_source_date_epoch_gives_one(project, monkeypatch):
    assert source(project).timestamp == int(project.git("show", "--no-patch", "--format=%ct"))
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1700000000")
    assert source(project).timestamp == 1700000000
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")
    assert source(project).timestamp == 315532800  # 1980, where a zip file's dates begin
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "yesterday")
    with pytest.raises(UsageError, match="SOURCE_DATE_EPOCH"):
        source(project)
