"""Build and pull images through the Docker API."""

import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from docker.errors import APIError

from build_tools.support.console import log
from build_tools.support.containers.runtime import Runtime, lines
from build_tools.support.errors import ToolError


def build_image(
    runtime: Runtime,
    dockerfile: Path,
    tag: str,
    *,
    files: Mapping[str, Path] | None = None,
    arguments: Mapping[str, str],
    labels: Mapping[str, str] | None = None,
    target: str | None = None,
) -> None:
    """Build `tag` from a context of just `files` (name: source), and stream the log."""
    with tempfile.TemporaryFile() as context:
        with tarfile.open(fileobj=context, mode="w") as archive:
            for name, source in sorted({"Dockerfile": dockerfile, **(files or {})}.items()):
                # Without the file's owner, mode and time, only its content can invalidate a cached layer.
                entry = tarfile.TarInfo(name)
                entry.size = source.stat().st_size
                with source.open("rb") as content:
                    archive.addfile(entry, content)
        context.seek(0)
        events = runtime.client.api.build(
            fileobj=context,
            custom_context=True,
            tag=tag,
            target=target,
            buildargs=dict(arguments),
            labels=dict(labels or {}),
            network_mode="host",
            rm=True,
            forcerm=True,
            decode=True,
        )
        for line in lines(_output(event, tag) for event in events):
            log.info("%s", line)


def choose_image(
    runtime: Runtime, *, given: str | None, bootstrapped: str, published: str, offline: bool = False
) -> str:
    """The user's choice, else the bootstrapped image if this machine has one, else the published one; pulled."""
    image = given or (bootstrapped if runtime.has_image(bootstrapped) else published)
    log.info("Using %s on %s%s.", image, runtime.name, ", as bootstrapped here" if image == bootstrapped else "")
    if offline and not runtime.has_image(image):
        raise ToolError(f"The build is offline, and {runtime.name} lacks {image}. Bring it with `{runtime.name} load`.")
    ensure_image(runtime, image)
    return image


def ensure_image(runtime: Runtime, image: str) -> None:
    """Pull `image` unless it is here."""
    if runtime.has_image(image):
        return
    log.info("Pulling %s", image)
    try:
        events = runtime.client.api.pull(image, stream=True, decode=True)
        reason = next(filter(None, map(_failure, events)), None)
    except APIError as error:
        reason = error.explanation
    if reason:
        raise ToolError(
            f"{runtime.name} cannot pull {image}: {reason}\n"
            "Where no registry can be reached, `nox -s base_image` bootstraps local images to use instead."
        )


def _output(event: Mapping[str, Any], tag: str) -> bytes:
    if reason := _failure(event):
        raise ToolError(f"Building {tag} failed: {reason}\nThe log above shows the step.")
    return str(event.get("stream", "")).encode()


def _failure(event: Mapping[str, Any]) -> str:
    """A stream has the status 200 however it ends. Docker deprecates `error`, and podman may send nothing else."""
    return str((event.get("errorDetail") or {}).get("message") or event.get("error") or "").strip()
