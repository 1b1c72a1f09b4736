"""A connection to Docker or podman through the Docker API."""

import codecs
import functools
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import docker
import requests
import urllib3
from docker.errors import DockerException, ImageNotFound
from docker.models.containers import Container
from docker.types import DeviceRequest

from build_tools.support.errors import ToolError, UsageError

RUNTIME_VARIABLE = "ENGINE_CONTAINER_ENGINE"
_API_TIMEOUT = 900  # Committing a layer that holds torch is silent for minutes.
_GPU_PROBE = "test -e /dev/nvidiactl || test -e /dev/dxg"  # The second is WSL's.
_ALL_GPUS = {
    "docker": DeviceRequest(count=-1, capabilities=[["gpu"]]),
    "podman": DeviceRequest(driver="cdi", device_ids=["nvidia.com/gpu=all"]),
}


class NoRuntimeError(ToolError):
    """Neither Docker nor podman can be used."""


@dataclass(frozen=True)
class Runtime:
    """`name` is the command that reaches the same runtime as `client`."""

    name: str
    client: docker.DockerClient

    def has_image(self, tag: str) -> bool:
        """Whether the image is already on this machine."""
        try:
            self.client.images.get(tag)
        except ImageNotFound:
            return False
        return True

    def run(
        self,
        image: str,
        command: Sequence[str],
        *,
        log: Callable[[str], None],
        timeout: float,
        environment: Mapping[str, str] | None = None,
        mounts: Mapping[Path, str] | None = None,
        gpus: bool = False,
        network: bool = True,
        entrypoint: Sequence[str] | None = None,
        user: str | None = None,
    ) -> int:
        """Run a container, pass each line of its output to `log`, and return its exit status.

        `mounts` maps a folder to "/target" or "/target:ro". Raises TimeoutError after `timeout` seconds.
        The container is removed however this ends.
        """
        if not self.has_image(image):
            raise UsageError(f"{self.name} has no image {image}. Build it with `nox -s image`, or pull it.")
        create = functools.partial(
            self.client.containers.create,
            image,
            environment=dict(environment or {}),
            volumes=[f"{folder.resolve()}:{target}" for folder, target in (mounts or {}).items()],
            device_requests=[_ALL_GPUS[self.name]] if gpus else None,
            # On the host's network, the user's proxy and mirror settings mean what they mean outside.
            network_mode="host" if network else "none",
            user=user,
            shm_size="1g",  # NCCL and gloo outgrow the default of 64 MB.
            detach=True,
        )
        # Older podman accepts a request for GPUs and drops it, and GPU tests would then pass on the CPU.
        if gpus and self._attend(create(["-c", _GPU_PROBE], entrypoint=["sh"]), log, timeout):
            raise ToolError(
                f"{self.name} started {image} without this machine's GPUs. Install the NVIDIA Container Toolkit, "
                "and use Docker or a podman whose Docker API passes CDI devices on."
            )
        container = create(list(command), entrypoint=None if entrypoint is None else list(entrypoint))
        return self._attend(container, log, timeout)

    def _attend(self, container: Container, log: Callable[[str], None], timeout: float) -> int:
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            subprocess.run([self.name, "kill", str(container.id)], capture_output=True, check=False)

        timer = threading.Timer(timeout, expire)
        try:
            container.start()
            timer.start()
            for line in lines(container.logs(stream=True, follow=True)):
                log(line)
            status = container.wait()["StatusCode"]
        finally:
            timer.cancel()
            container.remove(force=True, v=True)
        if expired.is_set():
            raise TimeoutError(f"The container was still running after {timeout:g} s.")
        return int(status)


@contextmanager
def connect() -> Iterator[Runtime]:
    """Connect to a running Docker, or else to podman. An API error inside the block becomes a ToolError."""
    connectors = {"docker": _docker, "podman": _podman}
    if wanted := os.environ.get(RUNTIME_VARIABLE):
        if wanted not in connectors:
            raise UsageError(f"{RUNTIME_VARIABLE} is {wanted!r}. Set it to docker or podman, or unset it.")
        connectors = {wanted: connectors[wanted]}
    reasons = []
    with ExitStack() as stack:
        for name, connector in connectors.items():
            try:
                if shutil.which(name) is None:
                    raise NoRuntimeError("not installed")
                client = stack.enter_context(connector())
                break
            except (NoRuntimeError, DockerException) as error:
                reasons.append(f"\n  {name}: {error}")
        else:
            raise NoRuntimeError(
                f"No container runtime can be used:{''.join(reasons)}\n"
                "Install podman (`apt-get install podman` on Debian and Ubuntu), or install and start Docker."
            )
        try:
            yield Runtime(name, client)
        except (DockerException, requests.RequestException, urllib3.exceptions.HTTPError) as error:
            reason = getattr(error, "explanation", None) or error
            raise ToolError(f"{name} failed: {reason}\nCheck the image's name, and `{name} info`.") from None


def why_unavailable() -> str | None:
    """None if there is a runtime, and otherwise the reason with its cure."""
    try:
        with connect():
            return None
    except NoRuntimeError as error:
        return str(error)


def lines(chunks: Iterable[bytes]) -> Iterator[str]:
    """Whole lines, without their endings, from a stream that is cut anywhere."""
    rest = ""
    for text in codecs.iterdecode(chunks, "utf-8", errors="replace"):
        *complete, rest = (rest + text).split("\n")
        yield from complete
    if rest:
        yield rest


@contextmanager
def _docker() -> Iterator[docker.DockerClient]:
    # The command knows about contexts, and cibuildwheel will go through it too.
    probe = subprocess.run(["docker", "version"], capture_output=True, text=True, check=False)
    if probe.returncode:
        raise NoRuntimeError(probe.stderr.strip())
    if "Podman" in probe.stdout.partition("Server:")[0]:
        raise NoRuntimeError("it is podman under another name")
    with closing(docker.from_env(timeout=_API_TIMEOUT)) as client:
        yield client


@contextmanager
def _podman() -> Iterator[docker.DockerClient]:
    """podman has no daemon, so serve its API on a private socket for as long as it is needed."""
    with tempfile.TemporaryDirectory(prefix="podman-") as folder, tempfile.TemporaryFile("w+") as errors:
        address = f"unix://{folder}/api"
        # It leaves by itself when idle, should we be killed. Its own session spares it a Ctrl-C, after which
        # containers must still be removed.
        command = ["podman", "system", "service", f"--time={4 * _API_TIMEOUT}", address]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=errors, stderr=errors, start_new_session=True
        ) as service:
            try:
                # It cannot start while another podman holds the image store, as one does to commit a layer.
                deadline = time.monotonic() + _API_TIMEOUT
                while not _is_listening(f"{folder}/api"):
                    if service.poll() is not None or time.monotonic() > deadline:
                        errors.seek(0)
                        raise NoRuntimeError(f"its API service did not start. {errors.read().strip()}")
                    time.sleep(0.02)
                with closing(docker.DockerClient(address, timeout=_API_TIMEOUT)) as client:
                    yield client
            finally:
                service.kill()


def _is_listening(path: str) -> bool:
    """A socket's file is there a little sooner."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0
