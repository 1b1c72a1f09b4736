import json
import shutil
import time

import pytest
from packaging.version import Version
from tiny_project import TinyProject

from build_tools.making.wheel.sdist import build_sdist
from build_tools.making.wheel.source import IDENTITY_FILE, identity_json
from build_tools.making.wheel.tree import read_tree
from build_tools.support.errors import UsageError


def source(project):
    return read_tree(project.load()).source


def assert_no_release(project, version, reason):
    found = source(project)
    date = time.strftime("%Y%m%d%H%M%S", time.gmtime(found.timestamp))
    assert found.version == version.format(commit=(found.commit or "")[:10], date=date)
    with pytest.raises(UsageError, match=reason):
        project.build(release=True)


def test_a_clean_tag_is_a_release(project):
    project.git("tag", "v1.2.3")
    assert project.build(release=True).name.startswith("pinion_engine-1.2.3-")


def test_a_tag_of_two_parts_is_a_release_too(project):
    project.git("tag", "v1.0")
    assert (source(project).version, source(project).caveats) == ("1.0", ())
    project.commit()
    assert_no_release(project, "1.1.dev1+g{commit}", "comes after the last")
    project.git("tag", "v1.1")  # One that follows its series does not hide the release itself.
    project.git("tag", "v1.1.0")
    assert source(project).version == "1.1.0"


def test_only_release_tags_count(project):
    for tag in ("nightly", "1.0.0", "v2", "v2.0.0.dev1", "v2.0.0+local", "v2.0.0.1", "kernels-v3.0.0"):
        project.git("tag", tag)
    assert_no_release(project, "0.0.0.dev{date}+g{commit}", "no vX.Y.Z tag")


def test_commits_after_a_tag_lead_toward_the_next_version(project):
    project.git("tag", "v1.2.3")
    project.commit()
    project.git("tag", "v9")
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
    project.write(IDENTITY_FILE, identity_json(source(project), "", []))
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


@pytest.mark.parametrize(
    ("tags", "version", "following"),
    [
        (["v1.2.3rc1"], "1.2.3rc1", "1.2.3rc2.dev1"),
        (["v1.2.3-beta.2"], "1.2.3b2", "1.2.3b3.dev1"),
        (["v1.2.3", "v1.2.3.post1"], "1.2.3.post1", "1.2.3.post2.dev1"),
        (["v1.2.10", "v1.2.9", "v1.2.10rc1"], "1.2.10", "1.2.11.dev1"),
    ],
)
def test_the_highest_tag_of_a_commit_is_its_version(project, tags, version, following):
    project.git("tag", tags[0])
    for tag in tags[1:]:  # git itself would prefer these, for being annotated.
        project.git("tag", "--message", "Release", tag)
    assert project.inputs(release=True).tree.source.version == version
    project.commit()
    assert Version(source(project).version).public == following


def test_without_tags_commits_sort_by_age_and_a_shallow_clone_gives_the_same_bytes(project, tmp_path):
    versions = []
    for second in range(5):
        project.commit(GIT_COMMITTER_DATE=f"{1_900_000_000 + second} -0{second}00")
        versions.append(Version(source(project).version))
    assert versions == sorted(set(versions))
    assert project.clone(tmp_path / "shallow", "--depth=1").build().read_bytes() == project.build().read_bytes()


@pytest.mark.parametrize("variable", ["", "_FOR_PINION_ENGINE"])
def test_a_pretended_version_serves_a_copy_without_git_and_is_otherwise_said_to_be_ignored(
    project, monkeypatch, caplog, variable
):
    monkeypatch.setenv(f"SETUPTOOLS_SCM_PRETEND_VERSION{variable}", "1.2.3")
    assert project.inputs().tree.source.version != "1.2.3"
    assert "PRETEND_VERSION is ignored" in caplog.text
    shutil.rmtree(project.root / ".git")
    assert project.inputs().tree.source.version == "1.2.3"


def edit_behind(flag):
    def hide(project):
        project.git("update-index", flag, "engine/cli.py")
        project.write("engine/cli.py", "def main(): pass\n")

    return hide


def edit_behind_a_filter(project):
    project.git("config", "filter.hide.clean", "git show HEAD:%f")
    project.write(".git/info/attributes", "cli.py filter=hide\n")
    project.write("engine/cli.py", "def main(): pass\n")
    project.git("add", "engine/cli.py")


def edit_behind_a_replacement(project):
    project.write("engine/cli.py", "def main(): pass\n")
    project.commit()
    project.git("replace", "v1.2.3", "HEAD")
    project.git("reset", "--soft", "v1.2.3")


def delete_behind_skip_worktree(project):
    project.git("update-index", "--skip-worktree", "csrc/cpu/where.cpp")
    (project.root / "csrc/cpu/where.cpp").unlink()


def check_out_sparsely(project):
    project.git("sparse-checkout", "set", "--no-cone", "/*", "!/engine/cli.py")


@pytest.mark.parametrize(
    ("hide", "message"),
    [
        (edit_behind("--skip-worktree"), "not committed, in engine/cli.py"),
        (edit_behind("--assume-unchanged"), "not committed, in engine/cli.py"),
        (edit_behind_a_filter, "not committed, in engine/cli.py"),
        (edit_behind_a_replacement, "not committed, in engine/cli.py"),
        (delete_behind_skip_worktree, "where.cpp is in the commit and not in this checkout"),
        (check_out_sparsely, "cli.py is in the commit and not in this checkout"),
    ],
)
def test_a_difference_that_git_status_does_not_show_is_no_release(project, hide, message):
    project.git("tag", "v1.2.3")
    project.git("status")
    hide(project)
    assert not project.git("status", "--porcelain")
    with pytest.raises(UsageError, match=message):
        project.inputs(release=True)


def test_a_sparse_checkout_with_all_inputs_gives_the_wheel_and_no_sdist(project, tmp_path):
    project.write("docs/page.md", "A page\n")
    project.commit()
    project.git("tag", "v1.2.3")
    whole = project.inputs(release=True).fingerprint
    project.git("status")
    project.git("sparse-checkout", "set", "--no-cone", "/*", "!/docs/")
    assert project.inputs(release=True).fingerprint == whole
    with pytest.raises(UsageError, match=r"docs/page\.md is in the commit"):
        build_sdist(project.load(), tmp_path)
