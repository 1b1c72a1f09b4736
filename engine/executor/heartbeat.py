"""Connects the ranks that torchrun started, and ends each when it loses another."""

import atexit
import ctypes
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from engine.errors import ConfigError, RankError
from engine.executor.watchdog import log_stack

SILENCE_SECONDS = 20
# Once one rank exits, torchrun ends the rest. Before that, those that run log their stacks, then a stopped one does,
# and a server answers its open requests.
STOPPED_RANKS_TURN, _LINGER_SECONDS = 2, 4
_RESTART = "Start the job again."
_CONNECTION_CURE = (
    "See the other machines' logs. On each, set GLOO_SOCKET_IFNAME to the interface that reaches the others, and open "
    "the firewall between them."
)

logger = logging.getLogger(__name__)


@functools.cache
def connect() -> "Heartbeat":
    if not dist.is_initialized():
        _init_process_group()
        _at_exit(lambda: dist.group.WORLD, functools.partial(_destroy, None))
    elif "gloo" not in dist.get_backend_config():
        raise ConfigError("The engine needs torch's default process group to use gloo. Let the engine set it up.")
    return Heartbeat()


def _init_process_group() -> None:
    # torchrun's own store is up before any rank starts. One that rank 0 hosts may take as long as its program does.
    hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    patience = timedelta(seconds=SILENCE_SECONDS) if hosted else dist.default_pg_timeout
    try:
        store, _, _ = next(dist.rendezvous("env://", timeout=patience))  # type: ignore[attr-defined]
        with _sharing_failure(store):
            dist.init_process_group("gloo")
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise RankError(f"This rank could not connect to the others ({cause}). {_CONNECTION_CURE}") from None


@contextmanager
def _sharing_failure(store: Any) -> Iterator[None]:
    """Gloo reports a failed connection only to the rank that dials, and would leave the one that listens waiting."""
    key = f"engine/unconnected/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    settled = threading.Event()

    def watch() -> None:
        with suppress(RuntimeError):  # The store ends with the first machine's torchrun.
            while not store.check([key]):
                if settled.wait(0.5):
                    return
        if not settled.is_set():
            _stop("Another rank could not connect, or has ended", _CONNECTION_CURE)

    watcher = threading.Thread(target=watch, name="engine-connection-watch", daemon=True)
    watcher.start()
    try:
        yield
    except RuntimeError:
        settled.set()
        with suppress(RuntimeError):
            store.set(key, "")
        raise
    finally:
        settled.set()
        watcher.join()


class Heartbeat:
    """Ends this process when a peer is lost, since nothing else gets a rank out of a collective that waits for it."""

    def __init__(self) -> None:
        self.failure: RankError | None = None
        self._ending = threading.Lock()
        self._begun = self._completed = 0
        self._worker = threading.get_ident()
        self._leaving = threading.Event()
        self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=SILENCE_SECONDS))
        thread = threading.Thread(target=self._beat, name="engine-heartbeat", daemon=True)
        thread.start()
        _at_exit(lambda: self._group, functools.partial(self._leave, thread))

    @contextmanager
    def together(self) -> Iterator[None]:
        """Marks work that cannot end unless every rank takes part."""
        self._begun += 1
        self._worker = threading.get_ident()
        yield
        self._completed = self._begun

    def end(self, failure: RankError, thread: int) -> NoReturn:
        with self._ending:
            self.failure = failure
            log_stack(os.environ["RANK"], thread)
            time.sleep(_LINGER_SECONDS)
            os._exit(1)

    def _leave(self, thread: threading.Thread) -> None:
        # A kernel may wait for an interrupted rank. CUDA would wait for it at exit, with no heartbeat to end that.
        if torch.cuda.is_initialized():
            with suppress(RuntimeError):
                torch.cuda.synchronize()
        self._leaving.set()
        thread.join()
        _destroy(self._group)
        del self._group

    def _beat(self) -> None:
        while True:
            leaving = self._leaving.wait(1)
            news = torch.tensor([not leaving, self._begun, -self._completed if leaving else -(2**62)], device="cpu")
            try:
                dist.all_reduce(news, dist.ReduceOp.MAX, self._group)
            except RuntimeError:
                self.end(_announce(f"A rank has died, or its host was silent for {SILENCE_SECONDS} s"), self._worker)
            anyone_stays, most_begun, least_completed_by_a_leaver = news[0], news[1], -news[2]
            if not anyone_stays:
                return
            if most_begun > least_completed_by_a_leaver:
                _stop("A rank's program ended while the others still needed it")


def _at_exit(group: Callable[[], object], leave: Callable[[], None]) -> None:
    """A forked child leaks the group instead. Freeing it joins threads that the child lacks, which hangs or crashes."""
    owner = os.getpid()
    atexit.register(lambda: leave() if os.getpid() == owner else ctypes.pythonapi.Py_IncRef(ctypes.py_object(group())))


def _destroy(group: Any) -> None:
    """Gloo's threads free tensors after a collective returns, and abort the process if Python is ending by then."""
    if dist.is_initialized():
        dist.destroy_process_group(group)


def _announce(reason: str, cure: str = _RESTART) -> RankError:
    failure = RankError(f"{reason}, so rank {os.environ['RANK']} stops. {cure}")
    logger.error("error: %s", failure)
    return failure


def _stop(reason: str, cure: str = _RESTART) -> NoReturn:
    _announce(reason, cure)
    os._exit(1)
