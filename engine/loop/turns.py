"""For callers that block: with no thread of the engine's own, one of them takes the steps for all."""

import os
import threading
from collections.abc import Callable

from engine.errors import RankError
from engine.executor.processes import FORKED
from engine.loop.core import Engine


class Turns:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._turn = engine, threading.Condition()
        self._stepper: tuple[int, int] | None = None
        self._callers: set[tuple[int, int]] = set()
        self._damaged = False

    def work_until(self, ready: Callable[[], bool]) -> None:
        """Take steps, or wait while another thread does. Only a request's end may change a waiter's `ready`."""
        engine, me = self._engine, (os.getpid(), threading.get_ident())
        # A fork made during another thread's call has the engine in mid-step, and nobody to finish it.
        if (stepper := self._stepper) and stepper[0] != me[0]:
            raise RankError(FORKED)
        try:
            with self._turn:
                self._callers.add(me)
                engine.guides.shared = len(self._callers) > 1
                self._turn.wait_for(lambda: ready() or not self._stepper)
                if ready():
                    return
                self._stepper = me
            if self._damaged:  # A second Ctrl-C cut the last recovery short.
                self._recover()
            # A spare step may be in flight when the last request ends.
            while not ready() or (engine.busy and not engine.streams):
                if engine.advance():
                    with self._turn:
                        self._turn.notify_all()
        except BaseException:
            if self._stepper == me:
                self._recover()
            raise
        finally:
            with self._turn:
                self._callers.discard(me)
                if self._stepper == me:
                    self._stepper = None
                    self._turn.notify_all()

    def _recover(self) -> None:
        self._damaged = True
        self._engine.reset()
        self._damaged = False
