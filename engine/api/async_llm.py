"""Generation for asyncio programs."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, cast

from engine.common.lora import LoRARequest
from engine.common.outputs import RequestOutput
from engine.common.sampling_params import RequestOutputKind, SamplingParams
from engine.config import EngineConfig, own_options
from engine.errors import ConfigError, EngineError, GenerationError, RankError, RequestError
from engine.executor.processes import FORKED
from engine.executor.torchrun import launched
from engine.loop.core import Engine
from engine.loop.driver import Driver
from engine.loop.intake import Prompt
from engine.loop.request import Request
from engine.loop.stream import Stream, wake


class _Background:
    """The thread that steps the engine. It does not refer to the AsyncLLM, which can therefore be collected."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self.driver = engine, Driver(engine)
        self.streams: dict[object, Stream | None] = {}
        """By request id. None is one whose prompt is still being prepared."""
        self.aborted: set[object] = set()
        self.failure: BaseException | None = None
        self.pid = os.getpid()
        # Apart from asyncio's own threads, where slow grammars would hold up every other request.
        # It is not shut down, since a call may still be on its way to it. Its threads end when it is collected.
        self.grammars = ThreadPoolExecutor(1024, "engine-grammars")
        self._thread = threading.Thread(target=self._run, name="engine-driver", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.driver.stop()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        try:
            self.driver.run()
            self.failure = EngineError("This AsyncLLM is closed. Create a new one.")
        except BaseException as error:
            self.failure = error
        streams = list(filter(None, list(self.streams.values())))
        for stream in streams:
            stream.failure = self.failure
        wake(streams)
        self._engine.close()


class AsyncLLM:
    """A loaded model whose concurrent calls share a batch. The options are those of `LLM`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config = EngineConfig(cast(str, model), **own_options("AsyncLLM", options))
        if launched() and config.tensor_parallel_size > 1:
            raise ConfigError("Under torchrun the ranks must keep in step, and AsyncLLM cannot. Use `engine serve`.")
        self._engine = Engine.load(config)
        self.config, self.limits = self._engine.config, self._engine.limits
        if self._engine.intake.grammars:
            self._engine.intake.grammars.warm_up()
        self._background = _Background(self._engine)
        self._close = weakref.finalize(self, self._background.close)

    @classmethod
    def from_engine_args(cls, engine_args: EngineConfig) -> "AsyncLLM":
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield the result as it grows. Cancelling the task, or closing the generator, aborts the request."""
        background, key = self._background, object() if request_id is None else request_id
        if key in background.streams:
            raise RequestError(f"The request {request_id!r} is still running. Use another id.", "request_id")
        background.streams[key] = None
        try:
            if background.failure:
                raise background.failure
            if background.pid != os.getpid():
                raise RankError(FORKED)
            request = await asyncio.to_thread(self._prepare, prompt, sampling_params, lora_request)
            if not request.compiled:
                await asyncio.wrap_future(background.grammars.submit(request.compile))
            request.id, kind = request.id if request_id is None else request_id, request.params.output_kind
            live = kind is not RequestOutputKind.FINAL_ONLY
            stream = background.streams[key] = Stream([request], live=live, loop=asyncio.get_running_loop())
            if background.failure:
                raise background.failure
            background.driver.submit(stream)
            if key in background.aborted:
                background.driver.cancel(stream)
            before = None
            while stream.unfinished:
                await stream.read()
                now = stream.result(request)
                if now.error and now.finished:
                    raise GenerationError(now.error, [now])
                if live or now.finished:
                    yield _since(before, now) if before and kind is RequestOutputKind.DELTA else now
                    before = now
        finally:
            background.aborted.discard(key)
            if left := background.streams.pop(key):
                background.driver.cancel(left)

    async def abort(self, request_id: str) -> None:
        """Its last result has the finish_reason "abort". A request that is not running is left alone."""
        if stream := self._background.streams.get(request_id):
            self._background.driver.cancel(stream)
        elif request_id in self._background.streams:
            self._background.aborted.add(request_id)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._engine.need_tokenizer().wrapped

    def close(self) -> None:
        """Fail the open calls, stop the ranks and give back their memory."""
        self._close()

    shutdown = close

    async def __aenter__(self) -> "AsyncLLM":
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _prepare(self, prompt: Prompt, params: SamplingParams | None, lora: LoRARequest | None) -> Request:
        generation = self._engine.generation
        params = SamplingParams(**generation.defaults) if params is None else params
        request = self._engine.intake.prepare(prompt, params, adapter=self._engine.adapters.get(lora))
        generation.warn_if_replaced([params])
        return request


def _since(before: RequestOutput, now: RequestOutput) -> RequestOutput:
    gains = [
        replace(
            new,
            text=new.text[len(old.text) :],
            token_ids=new.token_ids[len(old.token_ids) :],
            logprobs=new.logprobs and new.logprobs[len(old.token_ids) :],
        )
        for old, new in zip(before.outputs, now.outputs, strict=True)
    ]
    return replace(now, outputs=gains)
