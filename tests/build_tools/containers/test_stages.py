import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import uuid
import zipfile

import pytest
from checkout import LOCKS, PINS, PROJECT, ROOT, pinned_program
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from hub_weights import UnavailableError, fetch
from prerequisites import missing
from release_index import write_wheel

from build_tools.__main__ import main
from build_tools.automation.images import sbom
from build_tools.automation.verbs.image import COMMIT_LABEL, WHEEL_LABEL, build, generate
from build_tools.descriptions.derived import python_tag
from build_tools.fetch.environments import choose_lock
from build_tools.making.wheel.build import build_wheel, start_build
from build_tools.making.wheel.options import BuildOptions
from build_tools.support.containers.runtime import RUNTIME_VARIABLE, connect
from build_tools.support.errors import ToolError

DOCKERFILE = (ROOT / "docker" / "Dockerfile").read_text()


def test_bake_takes_every_version_from_versions_json(tmp_path):
    versions = json.loads((ROOT / "versions.json").read_text())
    versions["variable"] |= {"PYTHON_VERSION": {"default": "3.98"}, "TORCH_VERSION": {"default": "9.8.7"}}
    (tmp_path / "versions.json").write_text(json.dumps(versions))
    files = ["--file", tmp_path / "versions.json", "--file", "docker/docker-bake.hcl"]
    variables = {"PATH": os.defpath, "HOME": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/none"}
    printed = subprocess.check_output(
        [pinned_program("docker-buildx"), "bake", *files, "--print", "default", "aarch64"], cwd=ROOT, env=variables
    )
    targets = json.loads(printed)["target"]
    assert targets.keys() == {"runtime", "test", "runtime-aarch64", "test-aarch64"}
    for name, target in targets.items():
        arguments = target["args"]
        assert (arguments["BASE_IMAGE"], arguments["TORCH_VERSION"]) == ("python:3.98-slim", "9.8.7")
        assert arguments.keys() == set(re.findall(r"(?m)^ARG (\w+)", DOCKERFILE))
        assert (ROOT / "locks" / f"{arguments['LOCK']}.txt").is_file()
        assert f" AS {target['target']}\n" in DOCKERFILE
        assert target["target"] == name.removesuffix("-aarch64")
        expected = ("linux/arm64", "aarch64") if "aarch64" in name else ("linux/amd64", "x86_64")
        assert (*target["platforms"], arguments["WHEEL"]) == (expected[0], f"dist/*_{expected[1]}.whl")


def test_dockerfiles_write_no_version_of_their_own():
    for path in (ROOT / "docker").glob("*Dockerfile"):
        assert not re.findall(r"(?<![\d.])\d+\.\d+(?:\.\d+)?(?![\d.])", path.read_text()), path


def test_dockers_own_builder_runs_nothing_of_the_test_stage_on_its_way_to_the_runtime_stage():
    stages = {stage.split()[2]: stage for stage in re.split(r"(?m)^FROM ", DOCKERFILE)[1:]}
    assert "\nRUN " not in stages["test"]


def test_image_without_an_engine_says_how_to_get_one_before_building_anything(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv(RUNTIME_VARIABLE, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["image"]) == 1
    assert "apt-get install podman" in capsys.readouterr().err


@pytest.mark.parametrize("tag", ["Pinion", "a b", "pinion:", "", "a" * 60 + "!"])
def test_tag_that_no_engine_would_take_is_refused(tag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["image", "--tag", tag])
    assert "is not an image name" in capsys.readouterr().err


@pytest.mark.parametrize("model", ["./absent", "/absent/model", "~/absent", "a/b/c", ""])
def test_model_that_is_no_folder_and_no_hub_id_is_refused_before_anything_is_built(model, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["image", "--model", model])
    assert "neither a folder nor a hub id" in capsys.readouterr().err


def test_the_images_sbom_gives_what_pip_installed_with_its_hash_and_no_address(tmp_path):
    wheel = write_wheel(tmp_path, "Some_Package", "1.0+cpu", {})
    pip = [sys.executable, "-m", "pip", "install", "--isolated", "--no-index", "--dry-run", wheel]
    subprocess.run([*pip, "--report", tmp_path / "report.json"], check=True)
    text = subprocess.check_output([sys.executable, "-IS", sbom.__file__, tmp_path / "report.json", "a"], text=True)
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    (package,) = json.loads(text)["components"]
    assert package["purl"] == "pkg:pypi/some-package@1.0%2Bcpu"
    assert package["hashes"][0]["content"] == hashlib.sha256(wheel.read_bytes()).hexdigest()
    assert str(tmp_path) not in text


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.usefixtures("container_base")
def test_runtime_image_generates_without_root_or_a_compiler_and_keeps_its_dependencies(tmp_path, capsys, caplog):
    try:
        fetch("HuggingFaceTB/SmolLM2-135M-Instruct")
    except UnavailableError as error:
        missing(f"needs the hub: {error}")
    wheel = build_wheel(start_build(PROJECT, BuildOptions("pinned", "none", ())), tmp_path)
    tag = f"pinion-runtime-{uuid.uuid4().hex}"
    with connect() as runtime:
        try:
            assert main(["image", "--wheel", str(wheel), "--tag", tag]) == 0
            assert capsys.readouterr().out == f"{tag}\n"
            assert "Paris" in caplog.text

            image = runtime.client.images.get(tag)
            assert image.labels[WHEEL_LABEL] == hashlib.sha256(wheel.read_bytes()).hexdigest()
            assert re.fullmatch(r"([0-9a-f]{40}|unknown)(-dirty)?", image.labels[COMMIT_LABEL])
            output = []
            script = "id -u; for name in cc gcc g++ c++ clang nvcc ld; do command -v $name; done; ls /inputs 2>&-"
            runtime.run(tag, [script], entrypoint=["sh", "-c"], log=output.append, timeout=60, network=False)
            assert output == ["10001"]
            output.clear()
            runtime.run(tag, ["/opt/venv/sbom.cdx.json"], entrypoint=["cat"], log=output.append, timeout=60)
            versions = {each["name"]: each["version"] for each in json.loads("".join(output))["components"]}
            assert versions["transformers"] == PINS["transformers"]

            with pytest.raises(ToolError, match="generating in it ended with status"):
                generate(runtime, tag, str(tmp_path))

            (tmp_path / "edited").mkdir()
            edited = tmp_path / "edited" / wheel.name
            shutil.copy(wheel, edited)
            with zipfile.ZipFile(edited, "a") as archive:
                archive.writestr("engine/new_module.py", "")
            lock = choose_lock(LOCKS, "runtime", python_tag(PINS["python"]))
            build(runtime, edited, target="runtime", lock=lock, tag=f"{tag}:edited", base=None)
            before, after = (
                runtime.client.images.get(each).attrs["RootFS"]["Layers"] for each in (tag, f"{tag}:edited")
            )
            assert before[:-1] == after[:-1]
            assert before[-1] != after[-1]
        finally:
            for each in filter(runtime.has_image, (tag, f"{tag}:edited")):
                runtime.client.images.remove(each, noprune=True)
