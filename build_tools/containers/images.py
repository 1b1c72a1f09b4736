"""Build an image through the Docker API."""

import logging
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from docker.errors import APIError

from build_tools.containers.engine import Engine, lines
from build_tools.errors import ToolError

logger = logging.getLogger(__name__)


def build_image(
    engine: Engine,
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
        events = engine.client.api.build(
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
            logger.info("%s", line)


def ensure_image(engine: Engine, image: str) -> None:
    """Pull `image` unless it is here."""
    if engine.has_image(image):
        return
    logger.info("Pulling %s", image)
    try:
        events = engine.client.api.pull(image, stream=True, decode=True)
        reason = next(filter(None, map(_failure, events)), None)
    except APIError as error:
        reason = error.explanation
    if reason:
        raise ToolError(
            f"{engine.name} cannot pull {image}: {reason}\n"
            "Where no registry can be reached, `nox -s base_image` bootstraps local images to use instead."
        )


def _output(event: Mapping[str, Any], tag: str) -> bytes:
    if reason := _failure(event):
        raise ToolError(f"Building {tag} failed: {reason}\nThe log above shows the step.")
    return str(event.get("stream", "")).encode()


def _failure(event: Mapping[str, Any]) -> str:
    """A stream has the status 200 however it ends. Docker deprecates `error`, and podman may send nothing else."""
    return str((event.get("errorDetail") or {}).get("message") or event.get("error") or "").strip()
