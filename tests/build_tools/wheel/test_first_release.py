"""What the first release's own tools stored still opens with today's."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from checkout import ROOT
from tiny_project import CPU_ONLY, TinyProject, record

from build_tools.shipping.bisection.experiment import Journal

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stored(first_release, tmp_path_factory):
    """Its wheel, its sdist, and a cache that only it has used."""
    folder = tmp_path_factory.mktemp("stored")
    variables = {"ENGINE_BUILD_CACHE": folder / "cache", "ENGINE_COMPILE_CACHE": folder / "cache/outputs"}
    first_release.run("build_wheel", *CPU_ONLY, "--sdist", "--out", folder, **variables)
    yield next(folder.glob("*.whl")), next(folder.glob("*.tar.gz")), variables
    shutil.rmtree(folder)


@pytest.fixture
def upgraded(first_release, tmp_path):
    """Its pins, locks, step table and sources, under today's tools."""
    tree = first_release.copy(tmp_path / "upgraded")
    shutil.rmtree(tree.root / "build_tools")
    shutil.copytree(ROOT / "build_tools", tree.root / "build_tools", ignore=shutil.ignore_patterns("__pycache__"))
    tree.commit()
    return tree


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_its_wheel_is_rebuilt_from_its_record(stored, upgraded):
    wheel = stored[0]
    assert upgraded.run("reproduce", wheel).stdout.split()[1] == hashlib.sha256(wheel.read_bytes()).hexdigest()


def test_the_audit_says_all_that_it_said_of_its_wheel(stored, first_release, upgraded):
    then, now = (json.loads(tree.run("check_wheel", stored[0], "--json").stdout) for tree in (first_release, upgraded))
    assert then["passed"]
    assert holds(now, then)


def test_its_cache_is_enough_for_a_build_with_no_network(stored, upgraded):
    upgraded.run("pins", "--check")
    wheel = Path(upgraded.run("build_wheel", *CPU_ONLY, "--offline", **stored[2]).stdout.strip())
    assert record(wheel)["commit"] == upgraded.git("rev-parse", "HEAD")


def test_its_sdist_keeps_its_version(stored, tmp_path):
    wheel, sdist, _ = stored
    subprocess.run(["tar", "-xf", sdist, "-C", tmp_path], check=True)
    (unpacked,) = tmp_path.iterdir()
    assert TinyProject(unpacked).inputs().tree.source.version == record(wheel)["version"]


def test_its_tables_of_steps_and_models_give_the_same_pipeline(first_release, upgraded):
    pipelines = (yaml.safe_load(tree.run("ci", "--all", "--dry-run").stdout) for tree in (first_release, upgraded))
    then, now = ([(step["key"], step.get("depends_on")) for step in each["steps"]] for each in pipelines)
    assert now == then
    assert sum(key.startswith("dist-") for key, _ in then) > 2


def test_its_bisection_journal_is_resumed(first_release, tmp_path):
    write = (
        "import sys; from build_tools.bisection.journal import *;"
        "Journal(Path(sys.argv[1]), {'timeout': 9}).add(Trial(Version('2'), Verdict.BAD, 'exit 1', 3))"
    )
    subprocess.run([sys.executable, "-c", write, tmp_path / "trials.json"], cwd=first_release.root, check=True)
    (trial,) = Journal.resume(tmp_path / "trials.json", {"timeout": 9}).trials
    assert (trial.version, trial.verdict, trial.detail) == ("2", "BAD", "exit 1")
