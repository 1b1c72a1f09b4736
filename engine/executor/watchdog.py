"""Notices a step that does not end, and gets its caller out of it."""

import ctypes
import logging
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from engine.config import EngineConfig
from engine.errors import RankError, option
from engine.scheduling.plan import Limits

_DEFAULT_SECONDS = 300
# A CPU of 70 GFLOPS would need this long for a model of 70 billion weights.
_CPU_SECONDS_A_TOKEN = 2
_GRACE_SECONDS = 10

Result = TypeVar("Result")
Stop = Callable[[RankError, int], None]
"""Logs the ranks' stacks and ends their work, given the failure and the thread that waits for the step."""

logger = logging.getLogger(__name__)


def step_timeout(config: EngineConfig, limits: Limits) -> float:
    prefill = _CPU_SECONDS_A_TOKEN * limits.max_num_batched_tokens if config.device == "cpu" else 0
    return config.step_timeout or max(_DEFAULT_SECONDS, prefill)


class Watchdog:
    """Its thread only looks now and then, so that a step pays for no timer."""

    def __init__(self, seconds: float, stop: Stop) -> None:
        self.seconds, self._stop = seconds, stop
        self.failure: RankError | None = None
        self._caller: int | None = None
        self._calls = 0
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Make a call that waits for the ranks."""
        self._check()
        # A forked child has none of its parent's threads.
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(
                target=_watch, args=[weakref.ref(self)], name="engine-watchdog", daemon=True
            )
            self._thread.start()
        try:
            try:
                self._calls += 1
                self._caller = threading.get_ident()
                return function(*arguments)
            finally:
                self._leave()
                self._check()
        except BaseException:
            self._leave()  # An interruption may have landed in the first.
            if self.failure is None:
                raise
            raise self.failure from None

    def expire(self, reason: str) -> None:
        """Fail the call in progress, if there is one. Where nothing gets its caller out, end this process."""
        with self._lock:
            if self._caller is None or self.failure:
                return
            self.failure = RankError(reason)
            logger.error("%s", reason)
            self._stop(self.failure, self._caller)
        for _ in range(10 * _GRACE_SECONDS):
            if self._caller is None:
                return
            time.sleep(0.1)
        logger.error("error: The step cannot be interrupted, so this process ends.")
        os._exit(1)

    def _leave(self) -> None:
        with self._lock:
            self._caller = None

    def _check(self) -> None:
        if self.failure:
            raise self.failure


def _watch(reference: "weakref.ref[Watchdog]") -> None:
    """It counts its own naps and reads no clock, so the time that a program spends suspended is not held against it."""
    call, naps = 0, 0
    while (watchdog := reference()) and not watchdog.failure:
        nap = min(max(watchdog.seconds / 10, 0.001), 1)
        call, naps = watchdog._calls, naps + 1 if watchdog._caller is not None and watchdog._calls == call else 0
        if naps * nap >= watchdog.seconds:
            watchdog.expire(
                f"A step did not end within {watchdog.seconds:g} s, so the engine has stopped. The log shows where "
                f"each rank was. If it was only slow, raise {option('step_timeout')} or lower "
                f"{option('max_num_batched_tokens')}."
            )
        del watchdog
        time.sleep(nap)


def log_stack(rank: int | str, thread: int | None) -> None:
    if frame := sys._current_frames().get(thread or 0):
        logger.error("Rank %s was here:\n%s", rank, "".join(traceback.format_stack(frame)).rstrip())


def interrupt(failure: RankError, thread: int) -> None:
    """The `Stop` of a rank in this process. The exception arrives once the operator in progress has returned."""
    log_stack(0, thread)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(type(failure)))
