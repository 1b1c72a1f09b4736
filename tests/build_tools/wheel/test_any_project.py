"""The tools in a project that has none of Pinion's files."""

import json
import os
import random
import shutil
import subprocess
import sys
import tarfile

import pytest
from checkout import LOCKS
from plain_project import plain_project
from release_index import ReleaseIndex
from tiny_project import member, names

from build_tools import backend
from build_tools.audit.check import check_wheel
from build_tools.fetch.environments import create_environment
from build_tools.making.wheel.develop import develop
from build_tools.making.wheel.editable import editable_wheel
from build_tools.making.wheel.options import BuildOptions
from build_tools.shipping.history import export
from build_tools.support.errors import ToolError, UsageError

HELD = {
    *(f"my_ops/{name}" for name in ("__init__.py", "lib/libops.so", "lib/build_record.json")),
    *(f"my_ops-1.0.dist-info/{name}" for name in ("METADATA", "WHEEL", "RECORD", "sboms/My.Ops.cdx.json")),
    *(f"my_ops-1.0.dist-info/licenses/{name}-LICENSE.txt" for name in ("PyTorch", "libstdc++")),
}


@pytest.fixture(autouse=True)
def _compiled_once(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ENGINE_COMPILE_CACHE", str(tmp_path_factory.getbasetemp() / "plain-outputs"))


@pytest.fixture
def plain(tmp_path):
    return plain_project(tmp_path / "project")


@pytest.mark.parametrize(("where", "git"), [("", "none"), ("src/", "committed"), ("src/", "unborn")])
def test_the_wheel_holds_only_what_was_asked_for_by_every_route(tmp_path, monkeypatch, where, git):
    project = plain_project(tmp_path / "project", where)
    if git != "none":
        project.git("init", "--quiet", "--template=")
    if git == "committed":
        project.commit()
    wheel = project.build(nccl=None, architectures=None)
    assert (wheel.name.startswith("my_ops-1.0-py3-none-manylinux_2_28_"), names(wheel)) == (True, HELD)

    monkeypatch.chdir(project.root)
    assert (tmp_path / backend.build_wheel(str(tmp_path))).read_bytes() == wheel.read_bytes()
    sdist = tmp_path / backend.build_sdist(str(tmp_path))
    subprocess.run(["tar", "-xf", sdist], cwd=tmp_path, check=True)
    monkeypatch.chdir(tmp_path / "my_ops-1.0")
    assert (tmp_path / backend.build_wheel(str(tmp_path))).read_bytes() == wheel.read_bytes()


@pytest.mark.parametrize("where", ["", "src/"])
def test_an_editable_install_leads_to_the_package_and_nothing_else(tmp_path, monkeypatch, where):
    project = plain_project(tmp_path / "my_ops", where)  # From above it, the folder looks like the package.
    project.git("init", "--quiet", "--template=")
    project.commit()
    monkeypatch.chdir(project.root)
    environment = create_environment(LOCKS, tmp_path / "environment")
    environment.install("--no-deps", "--offline", tmp_path / backend.build_editable(str(tmp_path)))
    script = "import my_ops, importlib.util as u; print(my_ops.__file__, u.find_spec('tests'))"
    found = subprocess.check_output([environment.python, "-Bc", script], cwd=tmp_path, text=True)
    assert found == f"{project.root}/{where}my_ops/__init__.py None\n"
    assert (project.root / where / "my_ops/lib/libops.so").is_file()
    assert not project.git("status", "--porcelain")


def test_develop_makes_a_venv_with_torchs_cpu_build_and_the_dev_group(plain, tmp_path, monkeypatch):
    plain.inputs().fill_cache()  # while the real indexes are in reach
    monkeypatch.setattr("build_tools.support.machine.gpu_architectures", list)
    index, python = ReleaseIndex(tmp_path / "index", monkeypatch), f"cp3{sys.version_info.minor}"
    index.publish("torch", "2.13.0+cpu", tag=f"{python}-{python}-linux_{os.uname().machine}")
    index.publish("torch", "2.14.1")
    index.publish("helper", "1")
    plain.edit("pyproject.toml", "[tool.pinion.", '[dependency-groups]\ndev = ["helper"]\n[tool.pinion.')
    python = develop(plain.load(), BuildOptions.resolve(plain.load()), None)
    assert python == plain.root / ".venv/bin/python"
    script = "import helper, my_ops, torch; print(torch.VERSION, my_ops.__path__[0])"
    assert subprocess.check_output([python, "-Bc", script], text=True) == f"2.13.0+cpu {plain.root}/my_ops\n"
    assert (plain.root / "my_ops/lib/libops.so").is_file()


def test_a_frontend_gets_no_wheel_that_fails_its_audit(plain, tmp_path, monkeypatch):
    plain.edit("pyproject.toml", "sources =", 'link-flags = ["-Wl,-rpath,elsewhere"]\nsources =')
    monkeypatch.chdir(plain.root)
    with pytest.raises(SystemExit, match=r"failed its audit:\s+warning \[rpath\]"):
        backend.build_wheel(str(tmp_path))
    assert not list(tmp_path.glob("*.whl"))


def test_a_version_is_as_written_or_from_git(plain):
    plain.git("init", "--quiet", "--template=")
    plain.commit()
    with pytest.raises(UsageError, match=r"not tagged v1\.0"):
        plain.inputs(release=True)
    plain.git("tag", "v1.0")
    assert plain.inputs(release=True).tree.source.version == "1.0"
    plain.edit("pyproject.toml", 'version = "1.0"', 'version = "1.1"')
    assert (plain.inputs().tree.source.version, plain.inputs().tree.source.dirty) == ("1.1", True)
    plain.edit("pyproject.toml", 'version = "1.1"', 'dynamic = ["version"]')
    plain.commit()
    plain.git("tag", "v2.0.0")
    assert plain.inputs().tree.source.version == "2.0.0"


def test_a_folder_in_another_repository_keeps_out_what_that_ignores(tmp_path, monkeypatch):
    project = plain_project(tmp_path / "outer/project")
    project.git("init", "--quiet", "--template=", "..")
    project.write("../.gitignore", ".env\n")
    project.write("my_ops/.env", "secret")
    project.write("LICENSE", "Mine\n")
    project.write("setup.cfg", "[flake8]\n")
    assert names(wheel := project.build()) == HELD | {"my_ops-1.0.dist-info/licenses/LICENSE"}
    assert "nccl" not in json.dumps(json.loads(member(wheel, "build_record.json"))["pins"])
    monkeypatch.chdir(project.root)
    with tarfile.open(tmp_path / backend.build_sdist(str(tmp_path))) as sdist:
        assert not [name for name in sdist.getnames() if name.endswith(".env")]


@pytest.mark.parametrize("licence", ['"MIT"', '{ text = "MIT" }', '{ file = "LICENSE" }'])
def test_a_readme_and_each_form_of_licence_are_taken(plain, licence):
    plain.write("README.md", "# Mine\n")
    plain.write("LICENSE", "MIT\n")
    plain.edit("pyproject.toml", '"1.0"', f'"1.0"\nreadme = "README.md"\nlicense = {licence}')
    assert member(wheel := plain.build(), "licenses/LICENSE") == b"MIT\n"
    assert b"# Mine" in member(wheel, "METADATA")


def test_the_tools_pins_serve_arm_and_either_toolkit(plain):
    plain.edit("pyproject.toml", '["csrc"]', '["csrc"]\ncuda = true')
    for cuda in ("12", "13"):
        target = plain.inputs(architectures="9.0", processor="aarch64", cuda=cuda).plan.toolchain.target
        assert (target.processor, target.cuda[:2]) == ("aarch64", cuda)


def test_a_folder_that_a_larger_repository_holds_has_its_commit(tmp_path):
    project = plain_project(tmp_path / "outer/my kernels")
    project.write("../other.txt", "")
    project.git("init", "--quiet", "--template=", "..")
    project.commit()
    project.write("../other.txt", "no concern of the project's")
    source = project.inputs().tree.source
    assert (source.commit, source.dirty) == (project.git("rev-parse", "HEAD"), False)
    project.edit("csrc/answer.cpp", "42", "43")
    assert project.inputs().tree.source.dirty
    (tmp_path / "exported").mkdir()
    export(project.root, source.commit, tmp_path / "exported", tmp_path / "repositories")
    assert "42" in (tmp_path / "exported/csrc/answer.cpp").read_text()


def test_the_only_package_ships_whatever_its_name(plain):
    (plain.root / "my_ops").rename(plain.root / "kernels")
    assert plain.load().library_folder == "kernels/lib"
    plain.write("other/__init__.py", "")
    with pytest.raises(UsageError, match="no package my_ops/ or src/my_ops/"):
        plain.load()


@pytest.mark.parametrize(
    ("include", "packages", "home"),
    [
        ("", ["my/ops"], "my/ops"),
        ('"acme"', ["acme/fast/kernels"], "acme/fast/kernels"),
        ('"helpers", "my_ops"', ["helpers", "my_ops"], "my_ops"),
        ('"acme_*"', ["acme_a", "acme_b"], "acme_a"),
    ],
)
def test_the_libraries_go_into_a_package_of_the_projects_own(plain, include, packages, home):
    shutil.rmtree(plain.root / "my_ops")
    for package in packages:
        plain.write(f"src/{package}/__init__.py", "")
    plain.edit("pyproject.toml", '["csrc"]', f'["csrc"]\n[tool.setuptools.packages.find]\ninclude = [{include}]')
    assert plain.load().library_path == plain.root / "src" / home / "lib"


def test_two_projects_of_one_namespace_are_editable_together(tmp_path):
    for name in ("ops", "more"):
        project = plain_project(tmp_path / name)
        shutil.rmtree(project.root / "my_ops")
        project.write(f"my/{name}/__init__.py", "")
        project.edit("pyproject.toml", "My.Ops", f"my-{name}")
        shutil.unpack_archive(editable_wheel(project.load(), tmp_path), tmp_path / "site", "zip")
    script = "import site; site.addsitedir('site'); import my.ops, my.more"
    subprocess.run([sys.executable, "-IBc", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("sources", ["answer.cpp", "*.cpp"])
def test_a_source_at_the_root_has_the_headers_beside_it(plain, sources):
    shutil.rmtree(plain.root / "csrc")
    plain.write("answer.cpp", '#include "answer.h"\n')
    plain.edit("pyproject.toml", '"csrc"', f'"{sources}"')
    plain.write("answer.h", "int answer() { return 42; }\n")
    assert names(plain.build()) == HELD


def test_a_header_out_of_sight_is_named_with_the_cure(plain):
    plain.write("csrc/answer.cpp", '#include "../include/answer.h"\n')
    plain.write("include/answer.h", "")
    with pytest.raises(ToolError, match=r"lack of \.\./include/answer\.h.*in include-dirs"):
        plain.build()


@pytest.mark.parametrize("has_git", [False, True])
def test_litter_ships_only_if_it_is_tracked(plain, has_git, tmp_path, monkeypatch):
    if has_git:
        plain.write("my_ops/.env", "meant")
        plain.git("init", "--quiet", "--template=")
        plain.commit()
    for name in ("data/.env", ".DS_Store", "a.py~", "a.pyc", ".a.py.swp", ".ipynb_checkpoints/a.py"):
        plain.write(f"my_ops/{name}", "stray")
    assert names(wheel := plain.build()) - HELD == ({"my_ops/.env"} if has_git else set())
    assert not plain.inputs().tree.source.dirty
    monkeypatch.chdir(plain.root)
    subprocess.run(["tar", "-xf", backend.build_sdist(str(tmp_path))], cwd=tmp_path, check=True)
    monkeypatch.chdir(tmp_path / "my_ops-1.0")
    assert (tmp_path / backend.build_wheel(str(tmp_path))).read_bytes() == wheel.read_bytes()


def test_a_readme_is_the_same_as_windows_saves_it(plain):
    plain.edit("pyproject.toml", '"1.0"', '"1.0"\nreadme = "README.md"')
    plain.write("README.md", "\ufeff# Ops\r\nFast.\r\n")
    assert member(plain.build(), "METADATA").endswith(b"\n\n# Ops\nFast.\n")


def test_the_size_limit_is_the_projects(plain):
    plain.edit("pyproject.toml", "[tool.pinion.", "[tool.pinion]\nsize-limit = 1\n[tool.pinion.")
    plain.write("my_ops/table.bin", random.Random(0).randbytes(1 << 20))
    with pytest.raises(ToolError, match=r"(?s)limit is 1\b.*raise size-limit"):
        plain.build()
    plain.edit("pyproject.toml", "size-limit = 1", "size-limit = 250\nsize-limit-with-full-nccl = 1")
    assert check_wheel(plain.build()).size_limit == 250_000_000


@pytest.mark.parametrize("setting", ['develop-lock = "test"', 'offline-locks = ["test"]'])
def test_a_lock_that_a_setting_names_must_exist(plain, setting):
    plain.edit("pyproject.toml", "[tool.pinion.", f"[tool.pinion]\n{setting}\nlocks.tests = ['project']\n[tool.pinion.")
    with pytest.raises(UsageError, match=r"locks lacks 'test'.*'tests'"):
        plain.load()


def test_a_cuda_library_takes_any_gpu_and_no_nccl_unless_the_project_says_so(plain):
    with pytest.raises(UsageError, match="no library with cuda = true"):
        BuildOptions.resolve(plain.load(), architectures="9.0")
    plain.edit("pyproject.toml", '["csrc"]', '["csrc"]\ncuda = true')
    options = BuildOptions.resolve(plain.load(), architectures="7.5")
    assert (str(*options.architectures), options.nccl) == ("7.5", "none")
    assert BuildOptions.for_pip(plain.load()) == BuildOptions.resolve(plain.load())
    with pytest.raises(UsageError, match="bundles no NCCL"):
        BuildOptions.resolve(plain.load(), "full")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sources", "source", r"pyproject\.toml is not valid: tool.pinion.libraries.ops .* Did you mean 'sources'"),
        ("libraries.ops", "library.ops", "Did you mean 'libraries'"),
        ("tool.pinion.libraries.ops", "tool.other", r"has no \[tool.pinion\]"),
        ("torch>=2.10", "torch", r"torch>=X\.Y"),
        ("torch>=2.10", "torch>=2.4", "stable ABI starts at"),
        ("torch>=2.10", "torch>=2.11", "drifted"),
        ('version = "1.0"', "", "only the version can be dynamic"),
        ('"1.0"', '"1.0"\nscripts = "a"', "project.scripts must be a table"),
        ('["csrc"]', '["csrc"]\n[tool.setuptools]\npackages = ["a"]', "such as { find"),
        ('"1.0"', '"one"', "Invalid version"),
        ("dependencies", "dependancies", "Did you mean 'dependencies'"),
        ('"1.0"', '"1.0"\nlicense = "Apache 2"', "as SPDX does"),
        ('["csrc"]', '["csrc"]\nflags = ["-march=native"]', "tie the wheel to this machine"),
    ],
)
def test_a_mistake_is_named(plain, old, new, message):
    plain.edit("pyproject.toml", old, new)
    with pytest.raises(ToolError, match=message):
        plain.inputs()


def test_a_module_in_the_librarys_folder_is_not_dropped(plain):
    plain.write("my_ops/lib/helpers.py", "")
    with pytest.raises(UsageError, match=r"helpers\.py would be left out"):
        plain.inputs()


def test_the_backend_names_the_cure_as_this_project_has_it(plain, monkeypatch):
    monkeypatch.chdir(plain.root)
    with pytest.raises(SystemExit, match="no config setting 'cuda'"):
        backend.build_wheel("dist", {"cuda": "13"})
    shutil.rmtree("locks")
    monkeypatch.setattr("build_tools.support.errors.IN_CHECKOUT", False)
    with pytest.raises(SystemExit, match="Run `pinion-build pins`"):
        backend.build_wheel("dist")
