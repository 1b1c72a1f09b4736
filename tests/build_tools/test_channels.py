"""The index's channels, and its page for people."""

import html
import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from release_index import write_wheel

from build_tools.__main__ import main

CHANNELS = {"old": "torch2.13.0.cu12", "same": "torch2.13.0.cu13", "new": "torch2.14.1.cu13", "cpu": "torch2.14.1.cpu"}


@pytest.fixture
def site(tmp_path):
    """Has the package "tied" for each of CHANNELS."""
    for label in CHANNELS.values():
        add(tmp_path / "site", "tied", f"1+{label}", "torch==" + re.search(r"[\d.]+\d", label)[0])
    return tmp_path / "site"


def add(site, name, version, *requires, **options):
    wheel = write_wheel(site.parent, name, version, {f"{name}.py": repr(version)}, requires=requires, **options)
    assert main(["index", str(site), str(wheel)]) == 0


def places_of(site, name):
    """Every page's links must lead to files."""
    found, short = set(), {label: key for key, label in CHANNELS.items()} | {"site": "simple"}
    for page in site.rglob(f"{name}/index.json"):
        for file in json.loads(page.read_text())["files"]:
            assert (page.parent / file["url"].replace("%2B", "+")).is_file()
            found.add(short.get(page.parts[-4], page.parts[-4]))
    return found


@pytest.mark.parametrize(
    ("version", "requires", "places"),
    [
        ("1", [], "simple old same new cpu"),
        ("1+gabc", ["Torch>=2.14", "torch==2.0; extra == 'old'"], "simple new cpu"),
        ("1+torch2.13.0.cu13", ["torch>=2.10"], "simple same new"),
        ("1+gabc.torch2.13.0.cu13", ["torch>=2", "torch==2.13.0"], "same"),
        ("1+torch2.13.0.cu13", [], "same"),
        ("1+torch2.15.0.dev20270101.cu13", ["torch==2.15.0.dev20270101"], "torch2.15.0.dev20270101.cu13"),
        ("1", ["torch==2.13.0"], "old same torch2.13.0"),
        ("1", ["torch==2.13.0+cu128"], "old"),
        ("1", ["torch~=2.14.0"], "new cpu torch2.14.0"),
        ("1+torch2.14.1.cu13", ["torch==2.14.1", "torch==2.14.*"], "new"),
        ("1", ["torch~=2.14.0,>=2.14.1"], "new cpu torch2.14.1"),
        ("1", ["torch==2.14.*,!=2.14.0"], "new cpu torch2.14.1"),
        ("1+cu130torch2.14", ["torch>=2"], "new torch2.14.0.cu13"),
        ("1+pt213cu128", [], "old"),
        ("1+cu126", [], "simple old"),
    ],
)
def test_a_wheel_is_listed_only_where_it_leaves_torch_alone(site, version, requires, places):
    add(site, "p", version, *requires)
    assert places_of(site, "p") == set(places.split())
    assert places_of(site, "tied") == set(CHANNELS)


def test_a_new_channel_gets_the_earlier_wheels_and_no_page_offers_two_cudas(site):
    for label in ("torch2.13.0.cu12", "torch2.13.0.cu13"):
        add(site, "stable", f"1+{label}", "torch>=2.10")
    add(site, "later", "1+torch2.16.0.cu13", "torch==2.16.0")
    assert places_of(site, "stable") == {"old", "same", "new", "torch2.16.0.cu13"}


def test_pruning_keeps_the_last_wheel_that_an_older_torch_can_take(site):
    for version, oldest in (("1", "2.10"), ("2", "2.10"), ("3", "2.14")):
        add(site, "p", version, f"torch>={oldest}")
    assert main(["index", str(site), "--max-age=0"]) == 0
    assert sorted(path.name[2] for path in site.rglob("p-*.whl")) == ["2", "3"]
    assert places_of(site, "p") == {"simple", *CHANNELS}


@pytest.mark.parametrize("tool", ["uv", pytest.param("pip", marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", ["channel", "first page"])
def test_an_installer_takes_the_wheel_for_the_torch_that_is_there(site, tmp_path, tool, form):
    def run(*words):
        variables = {"PIP_CONFIG_FILE": os.devnull, "UV_NO_CONFIG": "1", "HOME": str(tmp_path)}
        subprocess.run([sys.executable, "-m", *words], env=variables, cwd=tmp_path, check=True)

    run("venv", "--without-pip", "user")
    python = "--python=user/bin/python"
    install = ["uv", "pip", "install", python] if tool == "uv" else ["pip", python, "install"]
    run(*install, "--no-index", write_wheel(tmp_path, "torch", "2.13.0", {}))
    words = [f"--index-url={site.as_uri()}/torch2.13.0.cu12/simple/", "tied"]
    if form == "first page":
        (command,) = re.findall(r"<code>(pip .*torch2.13.0.cu12.*?)</code>", (site / "index.html").read_text())
        words = shlex.split(re.sub("<span.*</span>", f"{site.as_uri()}/", command))[2:]
    run(*install, *words)
    installed = {path.name for path in tmp_path.glob("user/lib/*/site-packages/*.dist-info")}
    assert installed == {"torch-2.13.0.dist-info", "tied-1+torch2.13.0.cu12.dist-info"}


def test_the_first_page_has_a_column_a_python_and_keeps_metadata_as_text(site):
    add(site, "p", "1", tag="cp39-abi3-manylinux_2_28_aarch64")
    add(site, "p", "2", "torch>=2,<3,===<b>", tag="cp312-cp312-manylinux2014_x86_64")
    page = (site / "index.html").read_text()
    assert re.findall("<th>(.*?Python.*?)</th>", page.replace("</th>", "</th>\n")) == [
        "Any Python",
        "Python 3.9+",
        "Python 3.12",
    ]
    assert "<td>1<small>aarch64</small></td><td>2<small>x86_64</small></td>" in page
    assert ("<b>" in page, html.escape("<b>") in page) == (False, True)


def test_the_first_page_leaves_out_limits_on_torch_that_others_imply(site):
    add(site, "p", "1", "torch>=2.10,<4", "torch>=2.14,<3", "torch!=2.14.0")
    assert '<a href="simple/p/index.html">!=2.14.0,&lt;3,&gt;=2.14</a>' in (site / "index.html").read_text()


def test_a_first_page_of_the_users_own_stays(site):
    (site / "index.html").write_text("Ours")
    add(site, "p", "1")
    assert (site / "index.html").read_text() == "Ours"
