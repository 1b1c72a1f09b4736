"""What all requests share."""

import asyncio
import reprlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from engine.loop.core import Engine
from engine.server.admission import Admission
from engine.server.api import bodies
from engine.server.api.errors import ApiError
from engine.server.api.logprobs import Vocabulary
from engine.server.api.replies import ChatReply, CompletionReply, Reply
from engine.server.api.translate import Translator
from engine.server.config import MAX_CHOICES, ServerConfig
from engine.server.driver import Driver
from engine.server.metrics import Metrics

Result = TypeVar("Result")


class Service:
    def __init__(self, engine: Engine, config: ServerConfig, loop: asyncio.AbstractEventLoop) -> None:
        self.config, self.limits, self.started = config, engine.limits, int(time.time())
        self.admission = Admission(engine.limits.max_num_seqs + config.max_queue_length)
        self.metrics = Metrics(engine)
        self.metrics.open.set_function(lambda: self.admission.taken)
        self.driver = Driver(engine, self.metrics, loop)
        self._translator = Translator(engine, config.chat_template, min(MAX_CHOICES, self.admission.capacity))
        self._vocabulary = Vocabulary(self._translator.tokenizer)
        self._light, self._heavy = ThreadPoolExecutor(2, "server-light"), ThreadPoolExecutor(1, "server-heavy")

    async def off_loop(self, work: Callable[[], Result], *, heavy: bool) -> Result:
        """Heavy work has a lane of its own, so that it holds up neither light work nor more than one core."""
        return await asyncio.get_running_loop().run_in_executor(self._heavy if heavy else self._light, work)

    def require_model(self, name: str) -> None:
        if name not in self.config.names:
            message = f"The model {reprlib.repr(name)} does not exist. GET /v1/models lists this server's."
            raise ApiError(404, message, parameter="model", code="model_not_found")

    def read_completion(self, raw: bytes) -> Reply:
        body = bodies.parse(bodies.CompletionBody, raw)
        self.require_model(body.model)
        return CompletionReply(body, self._translator.completion(body), self._vocabulary)

    def read_chat(self, raw: bytes) -> Reply:
        body = bodies.parse(bodies.ChatBody, raw)
        self.require_model(body.model)
        return ChatReply(body, self._translator.chat(body), self._vocabulary)
