"""Brings the engine's progress from its thread to the clients on the event loop."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from engine.loop import driver
from engine.loop.core import Engine
from engine.loop.request import Request
from engine.server.api.replies import Progress
from engine.server.metrics import Metrics


class Job:
    """The requests of one HTTP call, seen from the event loop.

    Only a choice's latest progress is kept, so a slow reader gets longer pieces and holds up nobody.
    """

    def __init__(self, requests: Sequence[Request], arrived: float, *, streamed: bool) -> None:
        self.requests, self.arrived, self.streamed = requests, arrived, streamed
        self.unfinished = sum(len(request.completions) for request in requests)
        self._news: dict[int, Progress] = {}
        self._changed = asyncio.Event()

    async def news(self) -> dict[int, Progress]:
        """Wait for progress, and return it by choice."""
        await self._changed.wait()
        self._changed.clear()
        news, self._news = self._news, {}
        self.unfinished -= sum(progress.finish_reason is not None for progress in news.values())
        return news

    def tell(self, choice: int, progress: Progress) -> None:
        self._news[choice] = progress
        self._changed.set()


_Report = tuple[Job, int, Progress]


@dataclass
class _Running:
    job: Job
    first_choice: int
    unfinished: dict[int, int]
    """For each completion, how many of its tokens the job was told of."""
    last_token_at: float | None = None


class Driver(driver.Driver):
    def __init__(self, engine: Engine, metrics: Metrics, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(engine)
        self._metrics, self._loop = metrics, loop
        metrics.scheduler.held = lambda: self.held
        self._running: dict[Request, _Running] = {}

    def submit(self, job: Job) -> None:
        for index, request in enumerate(job.requests):
            n = len(request.completions)
            self._running[request] = _Running(job, index * n, dict.fromkeys(range(n), 0))
        self.add(job.requests, self._hear, leave_room=True)

    def abort(self, job: Job) -> None:
        self.cancel(job.requests)

    def _hear(self, requests: list[Request]) -> None:
        now, reports = time.monotonic(), []
        for request in requests:
            if any(completion.finish_reason == "abort" for completion in request.completions):
                self._end(request)
            else:
                reports += self._report(request, now)
        if reports:
            self._loop.call_soon_threadsafe(_deliver, reports)

    def _report(self, request: Request, now: float) -> list[_Report]:
        running, reports = self._running[request], []
        for index, told in list(running.unfinished.items()):
            completion = request.completions[index]
            if completion.finish_reason:
                del running.unfinished[index]
            elif running.job.streamed and len(completion.tokens) > told:
                running.unfinished[index] = len(completion.tokens)
            else:
                continue
            reports.append((running.job, running.first_choice + index, Progress.of(completion)))
        if running.last_token_at is None:
            self._metrics.first_token.observe(now - running.job.arrived)
        else:
            self._metrics.next_token.observe(now - running.last_token_at)
        running.last_token_at = now
        if not running.unfinished:
            self._metrics.duration.observe(now - running.job.arrived)
            self._end(request)
        return reports

    def _end(self, request: Request) -> None:
        del self._running[request]
        for completion in request.completions:
            self._metrics.generated.inc(len(completion.tokens))
            self._metrics.ended.labels(completion.finish_reason).inc()


def _deliver(reports: list[_Report]) -> None:
    for job, choice, progress in reports:
        job.tell(choice, progress)
