"""Whatever the project holds arrives in the wheel, and the gate notices when it does not."""

import shutil
import subprocess
import tarfile
import zipfile
from importlib.metadata import PathDistribution

import pytest
from tiny_project import TinyProject, member, names

from build_tools.making.wheel import metadata
from build_tools.making.wheel.sdist import build_sdist
from build_tools.native import plan
from build_tools.support.errors import ToolError, UsageError

PNG = b"\x89PNG\r\n\x1a\n\0\0\r\n"
SHIPPED = {
    "engine/data/logo.png": PNG,
    "engine/data/.hidden": b"1\n",
    "engine/data/table é.csv": b"a,b\r\n1,2\r\n",
    "engine/namespace/deep/module.py": b"",
    "engine/run.sh": b"#!/bin/sh\n",
    "engine/tracked.orig": b"ignored, and added by force\n",
    "engine_extra/__init__.py": b"",
}
ENTRY_POINTS = """
[project.gui-scripts]
engine-gui = "engine.cli:main"

[project.entry-points."some.plugins"]
first = "engine_extra"

[project.urls]
"Bug Tracker" = "https://example.invalid/issues"

[project.scripts]"""


@pytest.fixture
def untidy(project, tmp_path):
    for name, content in SHIPPED.items():
        project.write(name, content)
    (project.root / "engine/run.sh").chmod(0o755)
    project.git("add", "--force", "engine/tracked.orig")
    project.write("shared/prompts/chat.txt", "Hello\n")
    project.write("LICENSES/vendored/MIT.txt", "MIT\n")
    (project.root / "engine/prompts").symlink_to("../shared/prompts")
    (project.root / "engine/chat.txt").symlink_to("prompts/chat.txt")
    project.edit("pyproject.toml", '"NOTICE"]', '"NOTICE", "LICENSES/**/*.txt"]')
    project.edit("pyproject.toml", "\n[project.scripts]", ENTRY_POINTS)
    vendored = TinyProject(tmp_path / "vendored")
    vendored.write("module.py", "VENDORED = 1\n")
    vendored.write(".gitignore", "*.log\n")
    vendored.git("init", "--quiet")
    vendored.commit()
    project.git("submodule", "--quiet", "add", vendored.root.as_uri(), "engine/vendored")
    project.commit()
    project.git("tag", "v1.0.0")
    for name in ("engine/data/logo.png~", "shared/prompts/chat.txt.orig", "engine/vendored/run.log"):
        project.write(name, "litter")
    return project


def test_every_file_entry_point_and_licence_arrives(untidy):
    wheel = untidy.build(release=True)
    linked = {"engine/prompts/chat.txt": b"Hello\n", "engine/chat.txt": b"Hello\n"}
    expected = SHIPPED | linked | {"engine/vendored/module.py": b"VENDORED = 1\n"}
    with zipfile.ZipFile(wheel) as archive:
        assert {name: archive.read(name) for name in expected} == expected
        modes = [archive.getinfo(name).external_attr >> 16 & 0o777 for name in ("engine/run.sh", "engine/cli.py")]
        distribution = PathDistribution(zipfile.Path(archive, "pinion_engine-1.0.0.dist-info/"))
        groups = {each.name: each.group for each in distribution.entry_points}
        licences = distribution.metadata.get_all("License-File")
    assert modes == [0o755, 0o644]
    assert groups == {"engine": "console_scripts", "engine-gui": "gui_scripts", "first": "some.plugins"}
    assert licences == [
        "LICENSE",
        "LICENSES/vendored/MIT.txt",
        "NOTICE",
        "PyTorch-LICENSE.txt",
        "libstdc++-LICENSE.txt",
    ]
    assert member(wheel, "licenses/LICENSES/vendored/MIT.txt") == b"MIT\n"
    assert not [name for name in names(wheel) if name.endswith(("~", "txt.orig", ".log"))]


def test_a_crlf_clone_and_the_sdist_give_that_same_wheel(untidy, tmp_path):
    wheel = untidy.build().read_bytes()
    clone = untidy.clone(tmp_path / "clone", "--recurse-submodules", "--config=core.autocrlf=true")
    assert b"\r\n" in (clone.root / "engine/cli.py").read_bytes()
    assert clone.build(release=True).read_bytes() == wheel
    refusal = subprocess.run([clone.root / ".ci/nox", "-s", "nothing"], capture_output=True, text=True)
    assert "there is no session" in refusal.stderr

    sdist = build_sdist(clone.load(), tmp_path)
    with tarfile.open(sdist) as archive:
        assert archive.extractfile("pinion_engine-1.0.0/engine/data/logo.png").read() == PNG
    subprocess.run(["tar", "-xf", sdist, "-C", tmp_path], check=True)
    assert TinyProject(tmp_path / "pinion_engine-1.0.0").build().read_bytes() == wheel


@pytest.mark.slow
def test_that_wheel_is_reproduced_from_its_commit(untidy):
    untidy.write(".gitattributes", "engine/data export-ignore\n")
    untidy.commit()
    wheel = untidy.build()
    untidy.write("engine/later.py", "")
    untidy.commit()
    assert untidy.run("reproduce", wheel).stdout.startswith("reproduced")


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "submodule engine/vendored is not checked out"), (["--config=core.symlinks=false"], "checked out as a file")],
)
def test_a_clone_that_lacks_part_of_the_package_is_refused(untidy, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        untidy.clone(tmp_path / "clone", *options).inputs()


@pytest.mark.parametrize("with_git", [True, False])
@pytest.mark.parametrize("target", ["nowhere", "..", ".", "link"])
def test_a_link_to_nowhere_or_in_a_circle_is_refused(project, target, with_git):
    (project.root / "engine/link").symlink_to(target)
    if not with_git:
        shutil.rmtree(project.root / ".git")
    with pytest.raises(UsageError, match="leads nowhere, or in a circle"):
        project.inputs()


def test_a_link_out_of_the_repository_ships_and_is_no_release(project, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/data.bin").write_bytes(PNG)
    (project.root / "engine/outside").symlink_to(tmp_path / "outside")
    project.commit()
    project.git("tag", "v1.0.0")
    wheel = project.build()
    assert member(wheel, "engine/outside/data.bin") == PNG
    assert ".dirty" in wheel.name


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("engine/lib/notes.txt", "", "for what the build makes"),
        ("engine/a\\b.txt", "", "backslash"),
        ("engine/caf\udce9.txt", "", "not UTF-8"),
        ("engine/weights.bin", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("MANIFEST.in", "prune engine/data\n", "does not honour MANIFEST.in"),
        ("setup.cfg", "[options]\n", "does not honour setup.cfg"),
    ],
)
def test_a_file_that_cannot_be_honoured_is_refused(project, name, content, message):
    project.write(name, content)
    project.git("add", "--force", name)
    with pytest.raises(UsageError, match=message):
        project.inputs()


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (
            "pyproject.toml",
            '["engine*"]',
            '["engine*"]\nexclude = ["engine.data"]',
            "find has the unknown key 'exclude'",
        ),
        ("pyproject.toml", '["engine*"]', '["engine.cli"]', "must be a top-level package"),
        ("pyproject.toml", "[tool.ruff]", "[tool.setuptools.package-data]\na = []\n[tool.ruff]", "package-data"),
        ("pyproject.toml", "[tool.ruff]", "[tool.setuptools_scm]\n[tool.ruff]", "setuptools_scm"),
        ("pyproject.toml", '["version"]', '["version", "urls"]', "only the version can be dynamic"),
        ("pyproject.toml", "readme =", "read-me =", "read-me"),
        ("setup.py", "import os", "setup(ext_modules=[])", "ext_modules"),
    ],
)
def test_a_packaging_setting_that_is_not_honoured_is_refused(project, name, old, new, message):
    project.edit(name, old, new)
    with pytest.raises(UsageError, match=message):
        project.build()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("engine.cli:main", "engine.gone:main", "no such module"),
        ("engine.cli:main", "plugins:main", "no such module"),
        ("engine.cli:main", "single:main", "no such module"),
        ('["engine*"]', '["engine*", "plugin"]', "names 'plugin', and no folder"),
        ('"engine/lib"', '"plugins/lib"', "a folder in one of the packages"),
        ('"NOTICE"]', '"build/THIRD.txt"]', "git ignores build/THIRD.txt"),
        ('"NOTICE"]', '"/NOTICE"]', "paths below the root"),
        ('"NOTICE"]', "1]", "paths below the root"),
    ],
)
def test_what_is_named_and_would_not_ship_stops_the_build(project, old, new, message):
    for name in ("plugins/__init__.py", "single.py", "build/THIRD.txt"):
        project.write(name, "")
    project.edit("pyproject.toml", old, new)
    with pytest.raises(ToolError, match=message):
        project.build()


def test_the_libraries_stay_in_their_package_whatever_is_listed_first(project):
    project.write("adapters/__init__.py", "")
    project.write("LICENSE.a", "A\n")
    project.edit("pyproject.toml", '["engine*"]', '["adapters", "engine*"]')
    project.edit("pyproject.toml", '"NOTICE"]', '"./NOTICE", "LICENSE.[a-z]"]')
    wheel = project.build()
    assert {"adapters/__init__.py", "engine/lib/libpinion_cpu.so"} <= names(wheel)
    assert member(wheel, "licenses/LICENSE.a") == b"A\n"


def test_a_copy_without_git_leaves_out_what_git_would(project, tmp_path):
    project.write("engine/data/.gitignore", "# Notes\n*.log\n!kept.log\n/top/\nout/\ndeep/*.tmp\n")
    for name in ("a.log", "kept.log", "top/a", "deep/top/a", "deep/out/a", "out", "deep/a.tmp", "a.tmp", "a~", "#a#"):
        project.write(f"engine/data/{name}", "")
    copy = project.copy(tmp_path / "copy")
    shutil.rmtree(copy.root / ".git")
    with_git, without = ({name for name in names(each.build()) if "engine/" in name} for each in (project, copy))
    assert without == with_git
    assert {"engine/data/kept.log", "engine/data/a.log"} & without == {"engine/data/kept.log"}


def test_what_an_inner_repository_or_a_linked_folder_ignores_stays_out(project, tmp_path):
    for folder in (project.root / "engine/inner", tmp_path / "outside"):
        folder.mkdir()
        for name, text in ((".gitignore", ".env\n"), (".env", "secret"), ("kept.py", "")):
            (folder / name).write_text(text)
    project.git("init", "--quiet", "engine/inner")
    (project.root / "engine/linked").symlink_to(tmp_path / "outside")
    held = {name for name in names(project.build()) if name.endswith((".env", "kept.py"))}
    assert held == {"engine/inner/kept.py", "engine/linked/kept.py"}


@pytest.mark.parametrize("with_git", [True, False])
def test_behind_a_link_the_rules_are_those_of_where_it_leads(project, with_git):
    for name in ("shared/a.txt", "shared/a.log", "made/deep/b.txt", "made/deep/b.tmp"):
        project.write(name, "")
    project.write(".gitignore", "/made/\n*.log\n")
    project.write("made/.gitignore", "*.tmp\n")
    for name in ("shared", "made"):
        (project.root / "engine" / name).symlink_to(f"../{name}")
    if not with_git:
        shutil.rmtree(project.root / ".git")
    linked = {name for name in project.inputs().tree.files if name.startswith(("engine/shared", "engine/made/deep"))}
    assert linked == {"engine/shared/a.txt", "engine/made/deep/b.txt"}


def test_a_file_that_a_sparse_checkout_hides_behind_a_link_is_missed(untidy):
    untidy.write("shared/prompts/more.txt", "")
    untidy.commit()
    untidy.git("sparse-checkout", "set", "--no-cone", "/*", "!/shared/prompts/more.txt")
    with pytest.raises(UsageError, match=r"more\.txt is in the commit"):
        untidy.inputs()


@pytest.mark.parametrize("absolute", [False, True])
def test_a_release_is_refused_if_a_link_could_lead_elsewhere_in_another_clone(project, absolute):
    for version in ("v1", "v2"):
        project.write(f"data/{version}/table", version)
    current = project.root / "data/current"
    current.symlink_to(project.root / "data/v1" if absolute else "v1")
    (project.root / "engine/data").symlink_to("../data/current")
    project.commit()
    project.git("tag", "v1.0.0")
    if not absolute:
        assert member(project.build(release=True), "engine/data/table") == b"v1"
        project.git("update-index", "--skip-worktree", "data/current")
        current.unlink()
        current.symlink_to("v2")
    with pytest.raises(UsageError, match="not committed, in engine/data"):
        project.build(release=True)


def test_a_kernel_dropped_from_the_plan_fails_the_gate(project, monkeypatch):
    assign = plan.assign_sources
    monkeypatch.setattr(
        plan, "assign_sources", lambda *given: {each: found[1:] for each, found in assign(*given).items()}
    )
    with pytest.raises(ToolError, match=r"libpinion_cpu\.so lacks csrc/cpu/answer\.cpp"):
        project.build()


def test_each_fault_planted_in_the_packer_fails_the_gate(untidy, monkeypatch):
    write_wheel, small_member = metadata.write_wheel, metadata.small_member

    def changing(suffix, change):
        def write(file, members, *arguments):
            (name,) = (name for name in members if name.endswith(suffix))
            content = change(member(right, suffix))
            others = {each: members[each] for each in members if each != name}
            write_wheel(file, others | ({} if content is None else {name: small_member(content)}), *arguments)

        return write

    def adding(file, members, *arguments):
        write_wheel(file, members | {"engine/data/logo.png~": small_member(b"litter")}, *arguments)

    right = untidy.build(out=untidy.root / "build")
    dropped = (
        "logo.png",
        "prompts/chat.txt",
        "vendored/module.py",
        "_extra/__init__.py",
        "_cpu.so",
        "MIT.txt",
        ".cdx.json",
    )
    faults = [(changing(suffix, lambda _: None), f"{suffix} is missing") for suffix in dropped]
    faults += [
        (changing("run.sh", lambda content: content), "run.sh is not executable"),
        (changing("METADATA", lambda content: content.replace(b"Summary:", b"Other:")), "another Summary"),
        (adding, "is no file of the project"),
        (changing("cli.py", lambda content: content + b"\n"), "cli.py has other content"),
        (changing("logo.png", lambda content: content.replace(b"\r\n", b"\n")), "logo.png has other content"),
        (changing("entry_points.txt", lambda content: content.partition(b"\n\n")[0]), "entry point engine-gui"),
        (changing("METADATA", lambda content: content.replace(b"Requires-Dist: numpy\n", b"")), "requirement numpy"),
        (changing("METADATA", lambda content: content.replace(b"Bug Tracker", b"Bugs")), "another Project-URL"),
    ]
    for fault, message in faults:
        monkeypatch.setattr(metadata, "write_wheel", fault)
        with pytest.raises(ToolError, match=message):
            untidy.build()
        assert not list(untidy.root.glob("dist/*.whl"))
