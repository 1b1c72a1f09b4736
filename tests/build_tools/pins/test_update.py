"""The real uv and rattler, resolving a small project against an index and a channel on loopback."""

import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from checkout import cache_at
from loopback_mirror import Mirror
from release_index import write_wheel

from build_tools.__main__ import main
from build_tools.commands import pins as verb
from build_tools.descriptions.derived import require_no_drift
from build_tools.descriptions.locks import Locks
from build_tools.descriptions.pins import read_pins
from build_tools.fetch.environments import choose_lock, locked_environment, overlay
from build_tools.fetch.store import Store
from build_tools.resolve.bump import bumped
from build_tools.resolve.outdated import outdated
from build_tools.resolve.update import regenerate
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.process import run

PYPROJECT = """\
[project]
name = "site"
scripts = { engine = "engine.cli:main" }
requires-python = ">=3.10"
dependencies = ["torch>=2.10"]
optional-dependencies = { extra = ["xformers==1.0", "flash-attn-4==1.0"] }

[dependency-groups]
runtime = ["torch==2.10.0"]  # A comment.
build = ["tool==1.0"]
bot = ["tool"]
peer = ["helper"]

[tool.pinion]
python = "3.11"
separate-locks = { peer = ["peer"] }
versions-json = { TORCH_VERSION = "torch" }
wheels = { nccl = ["nvidia-nccl-cu12==2.18.3"], nvcc = ["nvidia-cuda-nvcc==13.0"] }
conda = { gcc = ["gxx_impl_linux-64==14.0"] }

[tool.pinion.locks]
build = ["build"]
bot = ["bot"]
runtime-cpu = ["project", "runtime"]
runtime-cuda = ["project", "runtime"]
test-cpu = ["project", "runtime", "bot"]
test-cuda = ["project", "runtime", "bot"]
extras-cuda = ["project", "runtime", "extras"]

[tool.cibuildwheel]
build = "cp311-manylinux_x86_64"
"""
HEADERS = {"torch/include/torch/headeronly/a.h": "int a;"}


class Site:
    def __init__(self, mirror, folder):
        self.mirror, self.folder, self.root = mirror, folder, folder / "project"

    def publish(self, name, version, files=None, **options):
        wheel = write_wheel(self.folder, name, version, files or {f"{name}.py": ""}, **options)
        self.mirror.publish(wheel.name, wheel.read_bytes())

    def regenerate(self, bump=None):
        return regenerate(self.root, Store(cache_at(self.folder / "cache")), bump)

    def snapshot(self):
        return {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    with Mirror() as mirror, pytest.MonkeyPatch.context() as patch:
        site = Site(mirror, tmp_path_factory.mktemp("site"))
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
            patch.delenv(name)
        patch.setenv("PIP_CONFIG_FILE", os.devnull)
        patch.setenv("PIP_INDEX_URL", mirror.index_url)
        patch.setenv("CONDA_CHANNEL_ALIAS", mirror.url)
        patch.setenv("UV_PYTHON_INSTALL_MIRROR", f"{mirror.url}/interpreters")
        patch.setenv("UV_CACHE_DIR", str(site.folder / "uv"))
        patch.setenv("ENGINE_BUILD_CACHE", str(site.folder / "cache"))

        for name in ("flash-attn-4", "helper", "triton"):
            site.publish(name, "1.0")
        for version in ("1.0", "2.0"):
            site.publish("tool", version, requires=["helper"])
        site.publish("tool", "3.0", tag="py3-none-win_amd64")
        site.publish("xformers", "1.0", requires=["torch"])
        site.publish("xformers", "2.0", requires=["torch==2.11.0"])
        for version in ("2.10.0", "2.11.0"):
            site.publish("torch", version, HEADERS, requires=["helper", "triton"])
        site.publish("torch", "2.10.0+cpu", HEADERS, requires=["helper"])
        site.publish("nvidia-cuda-nvcc", "13.0")
        site.publish("nvidia-nccl-cu12", "2.18.3", {"lib/libnccl.so.2": "library", "License.txt": "licence"})
        gcc = {"name": "gxx_impl_linux-64", "version": "14.0", "build": "0", "build_number": 0, "sha256": "ab" * 32}
        for subdir, packages in (("linux-64", {"gxx_impl_linux-64-14.0-0.conda": gcc}), ("noarch", {})):
            repodata = {"info": {"subdir": subdir}, "packages": {}, "packages.conda": packages}
            mirror.files[f"/conda-forge/{subdir}/repodata.json"] = json.dumps(repodata).encode()

        site.root.mkdir()
        (site.root / "pyproject.toml").write_text(PYPROJECT)
        site.regenerate()
        yield site


@pytest.fixture
def site(generated, tmp_path):
    site = Site(generated.mirror, tmp_path)
    shutil.copytree(generated.root, site.root)
    files = dict(site.mirror.files)
    yield site
    site.mirror.files = files


def names(lock):
    return [line.split()[0] for line in lock.read_text().splitlines() if line[0].isalpha()]


def test_the_cpu_lock_has_the_cpu_build_and_none_of_cudas_packages(site):
    require_no_drift(read_pins(site.root))
    assert names(site.root / "locks/runtime-cpu.txt") == ["helper==1.0", "torch==2.10.0+cpu"]
    assert names(site.root / "locks/runtime-cuda.txt") == ["helper==1.0", "torch===2.10.0", "triton==1.0"]


def test_new_releases_and_an_index_without_the_cpu_build_change_no_byte(site):
    site.publish("helper", "1.1")
    site.mirror.files = {path: content for path, content in site.mirror.files.items() if "+cpu" not in path}
    assert site.regenerate() == []
    assert not [path for path, _ in site.mirror.requests if path.startswith("/interpreters")]


def test_a_package_can_be_locked_without_its_dependencies(site):
    assert names(site.root / "locks/bot.txt") == ["helper==1.0", "tool==1.0"]
    setting = '[tool.pinion]\nlocks-without-dependencies = ["tool"]\n'
    (site.root / "pyproject.toml").write_text(PYPROJECT.replace("[tool.pinion]\n", setting))
    with pytest.raises(ToolError, match="without dependencies"):
        require_no_drift(read_pins(site.root))
    site.regenerate()
    assert names(site.root / "locks/bot.txt") == ["tool==1.0"]


def test_a_bump_changes_one_line_whatever_the_editor_saved(site, caplog):
    saved = b"\xef\xbb\xbf" + PYPROJECT.encode().replace(b"\n", b"\r\n")
    (site.root / "pyproject.toml").write_bytes(saved)
    assert "locks/build.txt" not in site.regenerate("Torch == 2.11.0")
    assert (site.root / "pyproject.toml").read_bytes() == saved.replace(b"==2.10.0", b"==2.11.0")
    assert json.loads((site.root / "versions.json").read_text())["variable"]["TORCH_VERSION"] == {"default": "2.11.0"}
    assert "no CPU build of torch 2.11.0 is locked" in caplog.text
    require_no_drift(read_pins(site.root))


@pytest.mark.slow
def test_a_bump_can_be_undone(site):
    before = site.snapshot()
    for bump in ("torch==2.11.0", "python==3.12", "torch==2.10.0", "python==3.11"):
        site.regenerate(bump)
        require_no_drift(read_pins(site.root))
    assert site.snapshot() == before


@pytest.mark.parametrize(
    ("bump", "reason"),
    [
        ("tool==9.0", "no such release"),
        ("gxx_impl_linux-64==9.0", "no such release"),
        ("tool==3.0", "has no wheel for Linux"),
        ("xformers==2.0", r"conflict with the pinned torch 2\.10\.0"),
        ("helper==1.0", "is not pinned"),
        ("torch>=2", "NAME==VERSION"),
        ("absent", "no lock holds it"),
        ("torch==2.10.0+cpu", r"Use 2\.10\.0\."),
        ("python==3.99", "Choose from: 3.10, 3.11"),
    ],
)
def test_a_bump_that_cannot_work_changes_nothing_and_says_why(site, bump, reason):
    before = site.snapshot()
    with pytest.raises(UsageError, match=reason):
        site.regenerate(bump)
    assert site.snapshot() == before


def test_a_locked_environment_is_reused_and_an_overlay_leaves_it_alone(site):
    base = locked_environment(Locks(site.root), "runtime", torch_build="cpu")
    layer = overlay(base, site.folder / "overlay")
    layer.install("tool==2.0")
    versions = "from importlib.metadata import version; print(version('torch'), version('tool'))"
    assert run([layer.python, "-c", versions]) == "2.10.0+cpu 2.0\n"
    site.mirror.requests.clear()
    assert locked_environment(Locks(site.root), "runtime", torch_build="cpu") == base
    assert not site.mirror.requests


def test_the_cuda_lock_installs_where_the_cpu_build_is_offered_too(site):
    environment = locked_environment(Locks(site.root), "runtime", torch_build="cuda")
    assert (environment.site_packages / "torch-2.10.0.dist-info").is_dir()


def test_the_cpu_lock_is_chosen_only_where_a_locked_cpu_build_is_offered(site, monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")  # No nvidia-smi, so no GPU.
    site.publish("torch", "2.10.0+cpu", HEADERS, tag="cp312-cp312-manylinux_2_28_x86_64")
    assert choose_lock(Locks(site.root), "test", "cp312") == "test-cuda"
    assert "--bump torch==2.10.0" in caplog.text
    site.regenerate("torch==2.10.0")
    assert choose_lock(Locks(site.root), "test", "cp312") == "test-cpu"
    assert choose_lock(Locks(site.root), "test", "cp313") == "test-cuda"


def test_a_bump_leaves_the_same_pin_of_the_other_processor_alone(site):
    text = '[tool.pinion.aarch64.wheels]\ntorch = ["torch==2.10.0"]\n' + PYPROJECT
    (site.root / "pyproject.toml").write_text(text)
    pins = bumped(read_pins(site.root), "torch", "2.11.0", Store(cache_at(site.folder / "cache")))
    assert (pins["torch"], pins["torch:aarch64"]) == ("2.11.0", "2.10.0")


def test_a_plain_project_locks_the_newest_torch_and_keeps_it_until_a_bump(site):
    text = '[project]\nname = "a"\ndependencies = ["torch>=2.10"]\n[tool.pinion.libraries.a]\nsources = ["csrc"]\n'
    (site.root / "pyproject.toml").write_text(text)
    (site.root / "locks/inputs.json").unlink()
    site.regenerate()
    assert sorted(path.name for path in (site.root / "locks").iterdir()) == ["inputs.json", "manifest.json"]
    locked = Locks(site.root).inputs_file()
    assert (locked.torch.version, locked.wheels, locked.conda) == ("2.11.0", {}, {})
    assert site.regenerate("torch==2.10.0") == ["locks/inputs.json", "locks/manifest.json"]
    assert site.regenerate() == []
    assert [(move.name, move.fits) for move in outdated(read_pins(site.root), Store())] == [("torch", "2.11.0")]
    for bump, message in (("torch==2.9.0", "depends on torch>=2.10"), ("ccache", "a pin of pinion-build")):
        with pytest.raises(UsageError, match=message):
            site.regenerate(bump)


def test_a_list_of_the_project_replaces_the_tools_of_that_name(site):
    locked = Locks(site.root).inputs()
    assert [file.version for file in locked.conda("gcc")] == ["14.0"]
    assert locked.conda("ccache") == Locks.own().inputs().conda("ccache")
    assert locked.on("aarch64").has("wheels", "cudart-12")
    assert not locked.on("aarch64").has("wheels", "nvcc")


def test_a_bump_of_a_pin_of_the_tool_that_a_project_holds_reaches_both_sets_of_locks(site):
    (tool := site.root / "build_tools/descriptions").mkdir(parents=True)
    (tool / "locks.py").touch()
    (tool.parent / "locks").mkdir()
    own = '[project]\nname = "t"\n[dependency-groups]\nbuild = ["tool==1.0"]\n[tool.pinion.locks]\nbuild = ["build"]\n'
    (tool.parent / "pyproject.toml").write_text(own)
    text = PYPROJECT.replace('build = ["tool==1.0"]\n', "").replace('["build"]', '["pinion-build:build"]')
    (site.root / "pyproject.toml").write_text(text)
    assert {"build_tools/pyproject.toml", "build_tools/locks/build.txt"} < set(site.regenerate("tool==2.0"))
    assert "tool==2.0" in names(site.root / "locks/bot.txt")
    require_no_drift(read_pins(site.root))


@pytest.fixture
def pins(site, monkeypatch, capsys):
    monkeypatch.setattr(verb, "ROOT", site.root)
    return lambda *options: (main(["pins", *options]), *capsys.readouterr())


def test_outdated_says_what_could_move_and_what_holds_the_rest_back(site):
    site.publish("helper", "1.1")
    site.publish("torch", "2.12.0rc1", HEADERS)
    site.publish("nvidia-cuda-nvcc", "14.0")
    before = site.snapshot()
    moves = {move.name: move for move in outdated(read_pins(site.root), Store())}
    assert {name: move.fits for name, move in moves.items()} == {
        "torch": "2.11.0",
        "tool": "2.0",
        "helper": "1.1",
        "python": "3.14",
        "xformers": "1.0",
        "nvidia-cuda-nvcc": "13.0",
    }
    assert "3.0 has no wheel for Linux" in moves["tool"].held_by
    assert "conflict with the pinned torch" in moves["xformers"].held_by
    assert "--bump nvidia-cuda-nvcc==14.0" in moves["nvidia-cuda-nvcc"].held_by
    assert site.snapshot() == before


@pytest.mark.slow
def test_a_bump_by_name_takes_the_newest_that_fits_and_prints_what_moved(site, pins):
    site.publish("helper", "1.1")
    assert [line for line in pins("--bump", "tool")[1].splitlines() if "->" in line] == ["tool 1.0 -> 2.0"]
    assert pins("--bump", "helper")[1].endswith("\nhelper 1.0 -> 1.1\n")
    status, _, err = pins("--bump", "xformers")
    assert (status, "conflict with the pinned torch" in err) == (2, True)
    require_no_drift(read_pins(site.root))


class Osv(BaseHTTPRequestHandler):
    """OSV's POST /v1/query."""

    def do_POST(self):
        query = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append((query["package"]["name"], query["version"]))
        ranges = [{"type": "ECOSYSTEM", "events": [{"introduced": "0"}, {"fixed": "2.11.0"}]}]
        found = {
            "id": "PYSEC-0-1",
            "aliases": ["CVE-0-1"],
            "affected": [{"package": query["package"], "ranges": ranges}],
        }
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps({"vulns": [found]} if query["package"]["name"] == "torch" else {}).encode())


@pytest.fixture
def osv(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Osv) as server:
        server.asked, server.status = [], 200
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("PIP_AUDIT_OSV_URL", f"http://127.0.0.1:{server.server_port}/v1/query")
        yield server
        server.shutdown()


def test_the_audit_asks_about_every_locked_release_and_fails_on_an_advisory(pins, osv):
    status, out, err = pins("--audit")
    assert (status, "known vulnerabilities in torch." in err) == (1, True)
    assert out.splitlines()[-1].split()[:5] == ["torch", "2.10.0", "PYSEC-0-1", "CVE-0-1", "2.11.0"]
    assert {("triton", "1.0"), ("xformers", "1.0"), ("nvidia-nccl-cu12", "2.18.3")} < set(osv.asked)


@pytest.mark.slow
def test_an_advisory_can_be_accepted_and_an_outage_is_no_pass(pins, osv):
    assert pins("--audit", "--ignore", "CVE-0-1")[0] == 0
    osv.status = 503
    status, _, err = pins("--audit", "--ignore", "CVE-0-1")
    assert (status, "nothing is known" in err, "Traceback" in err) == (1, True, False)
