"""Shares one engine among callers on any threads: the server's, those of `LLM` and those of `AsyncLLM`."""

import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from engine.errors import RankError
from engine.executor.processes import FORKED
from engine.loop.core import Engine
from engine.loop.request import Request
from engine.loop.share import Share
from engine.loop.stream import Stream, wake

# How often an idle engine looks whether a rank has died.
_IDLE_SECONDS = 0.1


class Driver:
    """`submit` and `cancel` only leave a note. One thread takes the steps in `run`, or any do in `work_until`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._streams: dict[Request, Stream] = {}
        self._shares: list[Share] = []
        self._stopped = False
        self._turn = threading.Condition()
        self._stepper: tuple[int, int] | None = None
        self._callers: set[tuple[int, int]] = set()
        self._recovering = False

    @property
    def held(self) -> int:
        """Prompts that wait here, and are not yet in the scheduler's queue."""
        return sum(len(share.held) for share in self._shares)

    def submit(self, stream: Stream, *, leave_room: bool = False) -> None:
        """With `leave_room`, its requests never take the whole engine."""
        self._inbox.put(partial(self._add, stream, leave_room))

    def cancel(self, stream: Stream) -> None:
        """Abort what is left of it."""
        if stream.unfinished:
            self._inbox.put(partial(self._cancel, stream))

    def stop(self) -> None:
        self._stopped = True

    def run(self) -> None:
        """Until `stop`, or until the engine fails."""
        self._engine.guides.shared = True
        while not self._stopped:
            if not (self._engine.busy or self._shares):
                with suppress(queue.Empty):
                    self._inbox.get(timeout=_IDLE_SECONDS)()
            self._step()

    def work_until(self, ready: Callable[[], bool]) -> None:
        """Take steps for everyone, or wait while another thread does. Only a request's end may change `ready`."""
        me = os.getpid(), threading.get_ident()
        # A fork made during another thread's call has the engine in mid-step, and nobody to finish it.
        if (stepper := self._stepper) and stepper[0] != me[0]:
            raise RankError(FORKED)
        try:
            with self._turn:
                self._callers.add(me)
                self._engine.guides.shared = len(self._callers) > 1
                self._turn.wait_for(lambda: ready() or not self._stepper)
                if ready():
                    return
                self._stepper = me
            if self._recovering:  # A second Ctrl-C cut the last recovery short.
                self._recover()
            # A spare step may be in flight when the last request ends.
            while not ready() or (self._engine.busy and not self._streams):
                self._step()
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

    def _step(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        if failure := self._engine.executor.failure:
            raise failure
        for share in self._shares:
            for request in share.due():
                self._engine.add(request)
        self._shares = [share for share in self._shares if share.held]
        self._tell(self._engine.step())

    def _add(self, stream: Stream, leave_room: bool) -> None:
        self._streams.update(dict.fromkeys(requests := stream.requests, stream))
        if leave_room and len(requests) > 1:
            self._shares.append(Share(requests, self._engine.limits))
            return
        for request in requests:
            self._engine.add(request)

    def _cancel(self, stream: Stream) -> None:
        running = [request for request in stream.requests if request in self._streams]
        for share in self._shares:
            while share.held and share.held[-1] in running:
                self._engine.add(share.held.pop())
        for request in running:
            self._engine.abort(request)
        self._tell(running)

    def _tell(self, requests: list[Request]) -> None:
        streams, ended = [], []
        for request in requests:
            streams.append(stream := self._streams[request])
            stream.hear(request, finished := request.finished)
            if finished:
                ended.append(request)
        wake(streams)
        if ended:
            for request in ended:
                del self._streams[request]
            with self._turn:
                self._turn.notify_all()

    def _recover(self) -> None:
        """An exception in mid-step leaves anything half done. What has finished is kept, and the rest starts again."""
        self._recovering = True
        self._tell([request for request in self._streams if request.finished])
        self._engine.reset()
        self._shares = []
        for request in self._streams:
            self._engine.intake.rewind(request)
            self._engine.add(request)
        self._recovering = False
