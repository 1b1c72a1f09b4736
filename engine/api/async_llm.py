"""Generation for asyncio programs."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from typing import Any, cast

from engine.api.llm import Loaded
from engine.common.inputs import LoRARequest
from engine.common.outputs import RequestOutput
from engine.common.sampling_params import RequestOutputKind, SamplingParams
from engine.config import EngineConfig, own_options
from engine.errors import ConfigError, EngineError, GenerationError, RankError, RequestError
from engine.executor.processes import FORKED
from engine.executor.torchrun import launched
from engine.loop.core import Engine
from engine.loop.intake import Prompt


class AsyncLLM(Loaded):
    """A loaded model whose concurrent calls share a batch. The options are those of `LLM`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config = EngineConfig(cast(str, model), **own_options("AsyncLLM", options))
        if launched() and config.tensor_parallel_size > 1:
            raise ConfigError("Under torchrun the ranks must keep in step, and AsyncLLM cannot. Use `engine serve`.")
        super().__init__(config)
        if self._engine.intake.grammars:
            self._engine.intake.grammars.warm_up()
        self._aborts: dict[object, Future[None]] = {}
        """For each open call, by its request id. Cancelling one aborts its request, once that is submitted."""
        self._pid = os.getpid()
        # The thread does not refer to this object, which can therefore be collected.
        thread = threading.Thread(target=_run, args=[self._engine], name="engine-steps", daemon=True)
        thread.start()
        self._close = weakref.finalize(self, _stop, self._engine, thread)

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield the result as it grows. Cancelling the task, or closing the generator, aborts the request."""
        engine, key = self._engine, object() if request_id is None else request_id
        if engine.failure:
            raise engine.failure
        if self._pid != os.getpid():
            raise RankError(FORKED)
        if key in self._aborts:
            raise RequestError(f"The request {request_id!r} is still running. Use another id.", "request_id")
        aborted = self._aborts[key] = Future()
        try:
            request = await asyncio.to_thread(self._request, prompt, sampling_params, lora_request)
            await request.compile_aside()
            request.id, kind = request.id if request_id is None else request_id, request.params.output_kind
            stream = engine.submit([request], live=(live := kind is not RequestOutputKind.FINAL_ONLY))
            aborted.add_done_callback(lambda _: engine.cancel(stream))
            while stream.unfinished:
                await stream.read()
                now = stream.result(request, delta=kind is RequestOutputKind.DELTA)
                if now.error and now.finished:
                    raise GenerationError(now.error, [stream.result(request)])
                if live or now.finished:
                    yield now
        finally:
            self._aborts.pop(key).cancel()

    async def abort(self, request_id: str) -> None:
        """Its last result has the finish_reason "abort". A request that is not running is left alone."""
        if aborted := self._aborts.get(request_id):
            aborted.cancel()

    async def reset_prefix_cache(self) -> bool:
        """As `LLM.reset_prefix_cache`."""
        self._engine.forgets_prefixes = True
        return True

    shutdown = Loaded.close

    async def __aenter__(self) -> "AsyncLLM":
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)


def _run(engine: Engine) -> None:
    try:
        engine.run()
        engine.fail(EngineError("This AsyncLLM is closed. Create a new one."))
    except BaseException as error:
        engine.fail(error)
    engine.close()


def _stop(engine: Engine, thread: threading.Thread) -> None:
    engine.stop()
    if thread is not threading.current_thread():
        thread.join()
