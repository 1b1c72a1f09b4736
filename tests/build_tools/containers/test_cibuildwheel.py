import re
from pathlib import Path

import pytest
from checkout import PINS, ROOT
from plain_project import plain_project
from tiny_project import BUILD_VARIABLES, TinyProject

from build_tools.making.wheel.container import pinned_image

pytest.importorskip("cibuildwheel")


def test_published_builder_is_pinned_by_digest():
    name = PINS.document["tool"]["cibuildwheel"]["manylinux-x86_64-image"]
    assert re.fullmatch(rf"\S+/{name}_x86_64@sha256:[0-9a-f]{{64}}", pinned_image(name))
    assert pinned_image("localhost/mine:1") == "localhost/mine:1"


@pytest.mark.slow
@pytest.mark.usefixtures("container_base")
def test_container_without_a_network_compiles_the_same_bytes_as_the_host(tmp_path, monkeypatch):
    for name in BUILD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ENGINE_COMPILE_CACHE", str(tmp_path / "outputs"))
    project = TinyProject.create(tmp_path / "a project")
    # Runs inside the container, and fails the build there if it has any interface but loopback.
    probe = 'before-all = "test $(grep -c : /proc/net/dev) = 1"\n'
    project.edit("pyproject.toml", "[tool.cibuildwheel.linux]\n", f"[tool.cibuildwheel.linux]\n{probe}")
    project.commit()
    on_host = project.build(nccl="pruned", architectures="9.0")

    options = ["--nccl", "pruned", "--cuda-archs", "9.0", "--out", tmp_path / "out"]
    result = project.run("build_wheel", "--container", *options, CIBW_ENVIRONMENT="ENGINE_TOOLCHAIN=system")
    assert Path(result.stdout.strip()).read_bytes() == on_host.read_bytes()
    assert "csrc/cuda/fill.cu" in result.stderr.partition("Compiled:")[2]


@pytest.mark.slow
@pytest.mark.usefixtures("container_base")
def test_a_plain_project_gets_the_same_bytes_in_a_container(tmp_path, monkeypatch):
    for name in BUILD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    project = plain_project(tmp_path / "project", "src/")
    project.edit("pyproject.toml", "requires = []", 'requires = ["pinion-build @ git+file:///out/of/reach"]')
    result = project.run("build_wheel", "--container", "--out", tmp_path / "out", PYTHONPATH=ROOT)
    assert Path(result.stdout.strip()).read_bytes() == project.build().read_bytes()
