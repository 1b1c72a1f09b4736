"""Start, drain and exit.

The engine has the main thread to itself. It was loaded there, and torch's device and CPU workers belong to a thread.
HTTP runs on a second one.
"""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import uvicorn

from engine.config import EngineConfig
from engine.errors import ConfigError
from engine.loop.core import Engine
from engine.server import torchrun
from engine.server.config import ServerConfig
from engine.server.connections import KEEP_ALIVE_SECONDS, Connection, Connections, Listener, connection_limit, tracking
from engine.server.routes import create_app
from engine.server.service import Service

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# After the engine has failed, probes and clients get a 503 for this long, which says more than a closed port.
_LINGER_SECONDS = 2
_LAST_BYTES_SECONDS = 2
_LAST_STEP_SECONDS = 10
_SWITCH_SECONDS = 0.0005

logger = logging.getLogger(__name__)


def serve(engine_config: EngineConfig, config: ServerConfig) -> None:
    """Returns once a signal has drained the server, and raises if the engine fails."""
    if torchrun.has_followed(engine_config):
        return
    if config.updates_adapters and not config.api_keys:
        logger.warning("Any client may load adapters from this machine and from the hub. Set --api-key to prevent it.")
    if config.max_connections:
        connection_limit(config.max_connections)  # Refused before the wait for a model.
    # Bound first, so that a taken port does not cost the wait for a model, but closed to probes until that is over.
    with _bind(config) as listener, torchrun.leading(engine_config) as engine:
        front = _Front(engine, config)
        # Whatever exists now stays, and a collection that walked it all would pause every stream.
        gc.freeze()
        gc.collect()
        # The engine's thread lets go of the GIL in every operator, and waits this long for it if another is busy.
        sys.setswitchinterval(_SWITCH_SECONDS)
        front.run(listener)


class _Front:
    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self._config, self._executor, self._loop = config, engine.executor, asyncio.new_event_loop()
        self._service = Service(engine, config)
        self._deadline: float | None = None
        self._watchdog = threading.Timer(_LAST_STEP_SECONDS, self._give_up)
        self._watchdog.daemon = True
        connections = Connections(self._service.max_connections, config.client_timeout, self._service.metrics)
        settings = uvicorn.Config(
            tracking(create_app(self._service)),
            http=cast(type[asyncio.Protocol], partial(Connection, connections)),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_LAST_BYTES_SECONDS,
        )
        self._http = uvicorn.Server(settings)

    def run(self, listener: Listener) -> None:
        with _explaining(self._config):
            listener.open(self._service.max_connections)
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: self._loop.call_soon_threadsafe(self._drain))
        host, port = listener.getsockname()[:2]
        serving = ThreadPoolExecutor(1, "server-http").submit(self._loop.run_until_complete, self._serve(listener))
        logger.info("Serving %s on http://%s:%d", self._config.names[0], f"[{host}]" if ":" in host else host, port)
        try:
            self._service.engine.run()
        except BaseException:
            self._loop.call_soon_threadsafe(self._fail)
            raise
        finally:
            # The last step is over, and giving back a busy GPU's memory may take longer than a step.
            self._watchdog.cancel()
            serving.result()

    def _drain(self) -> None:
        """A second signal ends the wait."""
        patience = self._config.shutdown_timeout if self._deadline is None else 0
        self._deadline = time.monotonic() + patience
        admission = self._service.admission
        admission.closed_because = "The server is shutting down. Try again."
        logger.info("Shutting down. Waiting up to %g s for %d open request(s).", patience, len(admission.tickets))

    def _fail(self) -> None:
        if not self._service.failed:
            self._service.failed, self._deadline = True, time.monotonic() + _LINGER_SECONDS
            self._service.admission.evict("The engine has failed, and the server is exiting. Try again.")

    async def _serve(self, listener: socket.socket) -> None:
        admission = self._service.admission
        try:
            serving = asyncio.create_task(self._http.serve([listener]))
            while not serving.done() and not self._is_over():
                await asyncio.wait([serving], timeout=0.1)
                # The engine's own thread may be stuck in the step that failed.
                if self._executor.failure:
                    self._fail()
            admission.evict("The server shut down before this request was done. Try again.")
            self._http.should_exit = True
            await serving
        finally:
            self._service.engine.stop()
            self._watchdog.start()

    def _is_over(self) -> bool:
        if self._deadline is None:
            return False
        return time.monotonic() >= self._deadline or not (self._service.failed or self._service.admission.tickets)

    def _give_up(self) -> None:
        reason = f"The engine's last step did not end within {_LAST_STEP_SECONDS} s of the shutdown."
        self._executor.watchdog.expire(reason)
        if not self._executor.failure:
            logger.error("error: %s", reason)
        os._exit(1)


def _bind(config: ServerConfig) -> Listener:
    with _explaining(config), ExitStack() as on_failure:
        # IPv4 first, because `localhost` often has an IPv6 address that a container cannot bind.
        family, kind, protocol, _, address = min(socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM))
        listener = on_failure.enter_context(Listener(family, kind, protocol))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        on_failure.pop_all()
    return listener


@contextmanager
def _explaining(config: ServerConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"Cannot listen on port {config.port} of {config.host}: {reason}. Choose another --port or --host."
        ) from None
