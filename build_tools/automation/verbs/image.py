"""Build the runtime or test image on Docker or podman, and generate text in it."""

import json
import os
import re
from pathlib import Path

from build_tools.arguments.checkout import checkout, chosen_wheel, wheel_option
from build_tools.arguments.parser import option
from build_tools.arguments.values import BadValueError, matching
from build_tools.audit.declared import record_of
from build_tools.automation.images import sbom
from build_tools.automation.verbs.base_image import BASE_IMAGE
from build_tools.descriptions.derived import VERSIONS, python_tag, require_no_drift
from build_tools.fetch.environments import choose_lock
from build_tools.fetch.store import Store
from build_tools.fetch.wheelhouse import wheelhouse
from build_tools.support.console import log
from build_tools.support.containers.images import build_image, choose_image
from build_tools.support.containers.runtime import Runtime, connect
from build_tools.support.errors import ToolError
from build_tools.support.files import read_text, sha256_file

WHEEL_LABEL = "dev.pinion.wheel.sha256"
COMMIT_LABEL = "org.opencontainers.image.revision"

_SBOM_SCRIPT = "build_tools/automation/images/sbom.py"  # where Bake finds it too
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = "The capital of France is"
_GENERATION_TIMEOUT = 900
_HUB_VARIABLES = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_DISABLE_XET", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")

_image_name = matching(
    r"([\w.-]+(:\d+)?/)?[a-z0-9]+([._/-]+[a-z0-9]+)*(:\w[\w.-]{0,127})?",
    "an image name. Use lower case, as in team/pinion:1.0",
)


def _model(text: str) -> str:
    # pathlib would take "" for the working folder.
    if not (os.path.isdir(text) or re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text, re.ASCII)):  # noqa: PTH112
        raise BadValueError(f"{text!r} is neither a folder nor a hub id such as owner/name")
    return text


def run(
    wheel: Path | None = wheel_option(),
    target: str = option(None, "(default: runtime)", choices=["runtime", "test"], default="runtime"),
    tag: str | None = option(None, "(default: pinion-TARGET)", _image_name),
    torch: str | None = option(
        None, "its build (default: cpu where there is no GPU and an index offers it, or cuda)", choices=["cpu", "cuda"]
    ),
    base: str | None = option("IMAGE", "(default: the one from `base_image` if it is here, otherwise Python's slim)"),
    model: str = option(None, "the hub id or folder to generate from (default: %(default)s)", _model, default=_MODEL),
) -> None:
    tag, abi = tag or f"pinion-{target}", python_tag(checkout().pins["python"])
    with connect() as runtime:
        lock = f"{target}-{torch}" if torch else choose_lock(checkout().locks, target, abi)
        build(runtime, chosen_wheel(wheel), target=target, lock=lock, tag=tag, base=base)
        generate(runtime, tag, model)
    print(tag)


def build(runtime: Runtime, wheel: Path, *, target: str, lock: str, tag: str, base: str | None) -> None:
    """Build one stage around `wheel`. Its packages are fetched out here, under the user's own index settings."""
    project, source = checkout(), record_of(wheel).source
    require_no_drift(project.pins)
    versions = json.loads(read_text(project.root / VERSIONS))["variable"]
    arguments = {name: versions[name]["default"] for name in ("PYTHON_VERSION", "TORCH_VERSION")}
    python = arguments["PYTHON_VERSION"]
    base = choose_image(runtime, given=base, bootstrapped=BASE_IMAGE, published=f"python:{python}-slim")
    packages = wheelhouse(Store(), project.locks, lock, python).glob("*.whl")
    labels = {
        "org.opencontainers.image.version": source.version,
        COMMIT_LABEL: f"{source.commit or 'unknown'}{'-dirty' if source.dirty else ''}",
        WHEEL_LABEL: sha256_file(wheel),
    }
    files = {f"wheelhouse/{package.name}": package for package in packages}
    files |= {f"locks/{lock}.txt": project.locks.path(lock), f"dist/{wheel.name}": wheel}
    files[_SBOM_SCRIPT] = Path(sbom.__file__)
    arguments |= {"BASE_IMAGE": base, "LOCK": lock}
    dockerfile = project.root / "docker" / "Dockerfile"
    build_image(runtime, dockerfile, tag, files=files, arguments=arguments, labels=labels, target=target)


def generate(runtime: Runtime, tag: str, model: str) -> None:
    """Generate text in the image, as its own user, from a folder on this machine or a model on the hub."""
    is_local = Path(model).is_dir()
    variables, mounts = ({}, {Path(model): "/mnt/models:ro"}) if is_local else _hub_access()
    log.info("Generating from %s in %s: %s ...", model, tag, _PROMPT)
    try:
        status = runtime.run(
            tag,
            ["generate", "/mnt/models" if is_local else model, _PROMPT, "--max-tokens", "16"],
            entrypoint=["engine"],
            log=lambda line: log.info("%s", line),
            timeout=_GENERATION_TIMEOUT,
            environment=variables,
            mounts=mounts,
            network=not is_local,
        )
    except TimeoutError as error:
        raise ToolError(f"{error} Choose a smaller model with --model.") from None
    if status:
        raise ToolError(
            f"{tag} was built, but generating in it ended with status {status}; the log above says why.\n"
            "Where the hub cannot be reached, give --model a folder that every user can read."
        )


def _hub_access() -> tuple[dict[str, str], dict[Path, str]]:
    """The variables and mounts with which a container reaches the hub the way that this machine does."""
    variables = {name: value for name, value in os.environ.items() if name.upper() in _HUB_VARIABLES}
    if not (bundle := os.environ.get("SSL_CERT_FILE")):
        return variables, {}
    return variables | {"SSL_CERT_FILE": "/etc/host-ca.pem"}, {Path(bundle): "/etc/host-ca.pem:ro"}
