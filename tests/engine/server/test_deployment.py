"""The KServe manifests, and the server inside the runtime image."""

import argparse
import json
import re
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest
import yaml
from checkout import LOCKS, PINS, PROJECT, ROOT
from huggingface_hub import snapshot_download
from sample_wheels import compile_library
from server_process import PATIENCE, wait_until

from build_tools.automation.verbs.image import build
from build_tools.descriptions.derived import python_tag
from build_tools.fetch.environments import choose_lock, locked_environment
from build_tools.making.wheel.build import build_wheel, start_build
from build_tools.making.wheel.options import BuildOptions
from build_tools.support.containers.runtime import connect
from engine.cli import serve

RUNTIME, SERVICE = (ROOT / "docker" / "kserve" / f"{name}.yaml" for name in ("serving-runtime", "inference-service"))
(CONTAINER,) = yaml.safe_load(RUNTIME.read_text())["spec"]["containers"]
FETCH = """
import sys, urllib.request
path, *body = sys.argv[1:]
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
print(opener.open("http://127.0.0.1:8080" + path, *map(str.encode, body)).read().decode())
"""


def test_the_manifests_agree_with_the_image_the_command_and_the_routes(tiny):
    model = yaml.safe_load(SERVICE.read_text())["spec"]["predictor"]["model"]
    assert model["runtime"] == yaml.safe_load(RUNTIME.read_text())["metadata"]["name"]
    default = json.loads(re.findall(r"(?m)^CMD (.*)", (ROOT / "docker" / "Dockerfile").read_text())[-1])
    assert CONTAINER["args"][: len(default)] == default
    parser = argparse.ArgumentParser(allow_abbrev=False)
    serve.add_arguments(parser)
    options = parser.parse_args(CONTAINER["args"][1:] + model["args"])
    assert (options.model, options.served_model_name) == ("/mnt/models", ["{{.Name}}"])
    for name in ("startupProbe", "readinessProbe", "livenessProbe"):
        probe = CONTAINER[name]["httpGet"]
        assert (probe["port"], tiny.get(probe["path"]).status_code) == (options.port, 200)


def test_knative_waits_as_long_as_the_startup_probe_and_allows_a_request_all_that_a_default_cluster_does():
    predictor, probe = yaml.safe_load(SERVICE.read_text())["spec"]["predictor"], CONTAINER["startupProbe"]
    minutes = int(predictor["annotations"]["serving.knative.dev/progress-deadline"].removesuffix("m"))
    assert 60 * minutes > probe["periodSeconds"] * probe["failureThreshold"]
    assert 300 < predictor["timeout"] <= 600


@pytest.mark.slow
def test_the_manifests_fit_kserves_own_models(tmp_path):
    def check(path):
        command = [
            locked_environment(LOCKS, "kserve").python,
            Path(__file__).parents[2] / "support" / "kserve_check.py",
            path,
        ]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    for path in (RUNTIME, SERVICE):
        result = check(path)
        assert result.returncode == 0, result.stderr
    damaged = tmp_path / "damaged.yaml"
    text = RUNTIME.read_text().replace("autoSelect", "autoselect").replace('"8080"', "8080")
    damaged.write_text(text.replace("mountPath: /dev/shm", ""))
    complaints = check(damaged).stderr
    assert "autoselect is unknown" in complaints
    assert "args[] is no str" in complaints
    assert "volumeMounts[]: " in complaints


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.usefixtures("container_base")
def test_the_runtime_image_serves_the_model_that_kserve_mounts_and_stops_on_sigterm(smollm2, tmp_path):
    model = shutil.copytree(snapshot_download(smollm2, allow_patterns=["*.json", "*.safetensors"]), tmp_path / "model")
    for path in (model, *model.rglob("*")):
        path.chmod(0o755)
    wheel = build_wheel(start_build(PROJECT, BuildOptions("pinned", "none", ())), tmp_path)
    tag, lock = f"pinion-serving-{uuid.uuid4().hex}", choose_lock(LOCKS, "runtime", python_tag(PINS["python"]))
    with connect() as runtime:
        build(runtime, wheel, target="runtime", lock=lock, tag=tag, base=None)
        # Any library will do to show that the loader looks where GKE mounts the driver.
        driver = compile_library(tmp_path / "nvidia", name="libmounted.so.1").parent
        volumes = [f"{model}:/mnt/models:ro", f"{driver}:/usr/local/nvidia/lib64:ro"]
        container = runtime.client.containers.create(tag, volumes=volumes, network_mode="none", cap_drop=["ALL"])

        def fetch(*arguments):
            command = [runtime.name, "exec", container.id, "python", "-c", FETCH, *arguments]
            return json.loads(subprocess.check_output(command, timeout=PATIENCE))

        try:
            container.start()
            wait_until(lambda: b"Serving " in container.logs() or container.reload() or container.status == "exited")
            assert b"on http://0.0.0.0:8080" in container.logs()
            assert fetch("/v2/health/ready") == {"ready": True}
            question = [{"role": "user", "content": "What is the capital of France?"}]
            body = json.dumps({"model": "/mnt/models", "messages": question, "temperature": 0})
            assert "Paris" in fetch("/openai/v1/chat/completions", body)["choices"][0]["message"]["content"]
            look = "import ctypes, os; ctypes.CDLL('libmounted.so.1'); print(os.environ['NVIDIA_VISIBLE_DEVICES'])"
            assert subprocess.check_output([runtime.name, "exec", container.id, "python", "-c", look]) == b"all\n"
            container.kill("SIGTERM")
            assert container.wait()["StatusCode"] == 0
        finally:
            container.remove(force=True)
            runtime.client.images.remove(tag, noprune=True)
