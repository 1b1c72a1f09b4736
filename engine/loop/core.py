"""The engine: requests go in, steps run, and each caller's stream hears of its own."""

import copy
import logging
import math
import queue
import random
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from engine.config import EngineConfig
from engine.loop.drafts import speculation
from engine.loop.intake import Intake
from engine.loop.loading import LoadedModel, load_model
from engine.loop.request import Completion, Request
from engine.loop.share import Share
from engine.loop.stream import Observer, Stream, wake
from engine.scheduling.plan import NO_TOKEN, Plan, StepResult
from engine.scheduling.scheduler import Counters, Scheduler, Step
from engine.scheduling.sequence import Sequence
from engine.text.guides import Guides

_NOT_FINITE = (
    "The model gave NaN or infinite logits. The likely causes are an overflow in float16 (use the dtype bfloat16 or "
    "float32), weights that are damaged or come from a training run that diverged, and faulty memory."
)
# How often an idle engine looks whether a rank has died.
_IDLE_SECONDS = 0.1

logger = logging.getLogger(__name__)


class Engine:
    """Any thread may `submit` what `intake` has prepared, `cancel` and `stop`. The rest is for one at a time."""

    def __init__(self, model: LoadedModel) -> None:
        self.model, self.config, self.executor, self.limits = model, model.config, model.executor, model.executor.limits
        self.intake = Intake(model)
        self.streams: dict[Request, Stream] = {}
        self.shares: dict[Stream, Share] = {}
        self._inbox: queue.SimpleQueue[tuple[Callable[[Stream], None], Stream]] = queue.SimpleQueue()
        self._stopped = False
        self.forgets_prefixes = False
        """Any thread may set it, and the prefix cache is then emptied before the next step."""
        self.failure: BaseException | None = None
        self.scheduler = self._new_scheduler(Counters())
        self._seeds = random.Random(None if self.config.seed is None else self.config.seed % 2**64)
        self._completions: dict[Sequence, Completion] = {}
        self._in_flight: deque[Step] = deque()
        self.guides = Guides(self.limits, self.executor.ranks_agree)
        self._undrawn: Step | None = None
        if self.intake.longest_cached < self.limits.max_model_len:
            logger.info("The KV cache limits a sequence to %d tokens.", self.intake.longest_cached)

    @classmethod
    def load(cls, config: EngineConfig) -> "Engine":
        return cls(load_model(config))

    @property
    def busy(self) -> bool:
        return bool(self._completions or self._in_flight)

    def submit(
        self, requests: list[Request], *, live: bool = False, observer: Observer | None = None, leave_room: bool = False
    ) -> Stream:
        """With `leave_room`, the requests never take the whole engine."""
        stream = Stream(requests, live=live, observer=observer)
        self._inbox.put((self._share if leave_room and len(requests) > 1 else self._open, stream))
        if self.failure:
            raise self.failure
        return stream

    def cancel(self, stream: Stream) -> None:
        """Abort what is left of it."""
        if stream.unfinished:
            self._inbox.put((self._cancel, stream))

    def stop(self) -> None:
        self._stopped = True

    def run(self) -> None:
        """Until `stop`, or until a step fails."""
        self.guides.shared = True
        while not self._stopped:
            self.advance(wait=0 if self.busy or self.shares else _IDLE_SECONDS)

    def advance(self, wait: float = 0) -> bool:
        """Take in what was submitted, run a step, and tell the streams. Returns whether a request has ended."""
        with suppress(queue.Empty):
            for _ in range(self._inbox.qsize() or wait > 0):
                act, stream = self._inbox.get(timeout=wait)
                act(stream)
        if self.forgets_prefixes:
            self.forgets_prefixes = False
            self.scheduler.reset_prefix_cache()
        if failure := self.executor.failure:
            raise failure
        for stream, share in list(self.shares.items()):
            for request in share.due():
                self.add(request)
            if not share.held:
                del self.shares[stream]
        return self._tell(self.step())

    def fail(self, failure: BaseException) -> None:
        """For good: every stream that is open or still to come raises this."""
        self.failure = failure
        streams = [*self.streams.values(), *(self._inbox.get()[1] for _ in range(self._inbox.qsize()))]
        for stream in streams:
            stream.failure = failure
        wake(streams)

    def add(self, request: Request) -> None:
        self._completions.update((completion.sequence, completion) for completion in request.completions)
        for completion in request.completions if request.params.seed is None else ():
            completion.sequence.first_seed = self._seeds.getrandbits(63)
        if request.constraint:
            self.guides.add(request.constraint, [each.sequence for each in request.completions])
        self.scheduler.add(request.completions[0].sequence)

    def end(self, request: Request, reason: str) -> None:
        for completion in request.completions:
            if not completion.finish_reason:
                completion.finish(reason)
            if completion.sequence in self._completions:
                self._retire(completion.sequence)

    def step(self) -> list[Request]:
        """Run one step, and return the requests that got a token from it, or an `error`."""
        failed = self._gather_masks()
        while len(self._in_flight) < self.limits.steps_in_flight and (step := self.scheduler.schedule()):
            step.plan.masked = self.guides.guides_any(step.drawn)
            self.executor.submit(step.plan)
            # Chunks and draws that outlived the step would age in the cycle collector, and hasten its full passes.
            self._in_flight.append(replace(step, plan=Plan(scorings=step.plan.scorings)))
            if step.plan.masked:
                self._undrawn = step
                if self.guides.foresee(step.drawn):
                    failed += self._gather_masks()
                if len(self._in_flight) > 1:
                    break
                self._draw()
        self.scheduler.set_aside(self.guides.lagging())
        if not self._in_flight:
            if self._completions:
                self.guides.rest()
            return failed
        advanced = self._apply(self._in_flight.popleft(), self.executor.collect())
        if self._undrawn:
            # The masks needed the tokens that have just come back. Meanwhile the device runs their step's model.
            failed += self._gather_masks()
            self._draw()
        return list(dict.fromkeys(advanced + failed)) if failed else advanced

    def reset(self) -> None:
        """Mend whatever an exception in mid-step left half done. Requests start again, without the prefix cache."""
        self._tell([request for request in self.streams if request.finished])
        self._completions, self._in_flight = {}, deque()
        self._undrawn = None
        self.guides.clear()
        self.shares.clear()
        self.scheduler = self._new_scheduler(self.scheduler.counters)
        self.executor.reset()
        for request in self.streams:
            self.intake.rewind(request)
            self.add(request)

    def close(self) -> None:
        self.guides.clear()
        if self.intake.grammars:
            self.intake.grammars.close()
        self.executor.close()

    def _open(self, stream: Stream) -> None:
        self.streams |= dict.fromkeys(stream.requests, stream)
        for request in stream.requests:
            self.add(request)

    def _share(self, stream: Stream) -> None:
        self.streams |= dict.fromkeys(stream.requests, stream)
        self.shares[stream] = Share(stream.requests, self.limits)

    def _cancel(self, stream: Stream) -> None:
        self.shares.pop(stream, None)
        for request in (running := [request for request in stream.requests if request in self.streams]):
            self.end(request, "abort")
        self._tell(running)

    def _tell(self, requests: list[Request]) -> bool:
        streams, before = [self.streams[request] for request in requests], len(self.streams)
        for request, stream in zip(requests, streams, strict=True):
            stream.hear(request, finished := request.finished)
            if finished:
                del self.streams[request]
        wake(streams)
        return len(self.streams) < before

    def _new_scheduler(self, counters: Counters) -> Scheduler:
        caching, drafts = self.config.enable_prefix_caching, speculation(self.config, self.executor)
        return Scheduler(self.limits, prefix_caching=caching, counters=counters, speculation=drafts)

    def _gather_masks(self) -> list[Request]:
        """Returns the requests whose grammars have failed."""
        failed = []
        for sequence, error in self.guides.gather():
            failed.append(request := self._completions[sequence].request)
            request.error = error
            # Before its first token, a grammar that has compiled can fail only for want of a process.
            if request.constraint and any(each.tokens for each in request.completions):
                request.at_fault = request.constraint.parameter
            self.end(request, "error")
        return failed

    def _draw(self) -> None:
        step, self._undrawn = self._undrawn, None
        assert step is not None
        masks, late = self.guides.masks(step.drawn)
        self.executor.draw(masks)
        for draw in late:
            self.scheduler.take_back(step.drawn[draw])
            # Its token goes to a stand-in, and is dropped like that of a sequence that has ended.
            step.drawn[draw] = copy.copy(step.drawn[draw])

    def _apply(self, step: Step, result: StepResult) -> list[Request]:
        prompt_scores, token_scores = iter(result.prompt_scores), iter(result.token_scores)
        advanced: dict[Request, None] = {}
        for sequence, scoring in zip(step.scored, step.plan.scorings, strict=True):
            scores = [next(prompt_scores) for _ in scoring.targets]
            if completion := self._completions.get(sequence):
                if all(math.isfinite(score.logprob) for score in scores):
                    for score in scores:
                        completion.request.add_prompt_score(score)
                elif self._fails(completion):
                    advanced[completion.request] = None
        for sequence, token in zip(step.drawn, result.tokens, strict=True):
            token_score = None if sequence.params.logprobs is None else next(token_scores)
            # A sequence that has ended may still have had a step in flight, and a wrong draft voids the draws after it.
            if not (completion := self._completions.get(sequence)) or not sequence.in_flight:
                continue
            if token != NO_TOKEN:
                self.scheduler.advance(sequence, token)
                completion.add(token, token_score)
                if completion.finish_reason:
                    self._retire(sequence)
                else:
                    self.guides.follow(sequence, token)
            elif not self._fails(completion):
                continue
            advanced[completion.request] = None
        return list(advanced)

    def _fails(self, completion: Completion) -> bool:
        """Deal with logits that are not finite, and return whether that ended the request.

        Attention weighs a later token's NaN by 0, which leaves NaN in the KV of a sound prefix. So a sequence that took
        KV from the prefix cache may be blameless, and is computed once more without it.
        """
        sequence, request = completion.sequence, completion.request
        self.scheduler.blocks.withdraw(sequence)
        if sequence.borrowed:
            completion.sequence = sequence.afresh(scored=len(request.prompt_logprobs))
            self.guides.replace(sequence, completion.sequence)
            self._retire(sequence)
            self._completions[completion.sequence] = completion
            self.scheduler.add_first(completion.sequence)
            return False
        request.error = _NOT_FINITE
        self.end(request, "error")
        return True

    def _retire(self, sequence: Sequence) -> None:
        self.scheduler.finish(sequence)
        del self._completions[sequence]
        self.guides.remove(sequence)
