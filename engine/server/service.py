"""What all requests share."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

from engine.loop.core import Engine
from engine.loop.driver import Driver
from engine.loop.stream import Piece
from engine.server.admission import Admission
from engine.server.api.replies import Reply
from engine.server.api.translate import Translator
from engine.server.config import MAX_CHOICES, ServerConfig
from engine.server.connections import connection_limit
from engine.server.metrics import Metrics

_LARGE_BODY_BYTES = 256 * 1024
_LARGE_REPLY_SCORES = 512

Reader = Callable[[bytes], Reply | bytes]
"""From a body to a reply that is still to be generated, or to a finished one's JSON."""


class Service:
    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self.config = config
        self.max_connections = connection_limit(config.max_connections)
        self.failed, self.intake = False, engine.intake
        self.admission = Admission(
            engine.limits.max_num_seqs + config.max_queue_length, self.max_connections, config.max_body_size
        )
        self.driver = Driver(engine)
        self.metrics = Metrics(engine, self.driver, config.names[0] if config.enable_vllm_metrics else None)
        self.metrics.open.set_function(lambda: self.admission.taken)
        self.translator = Translator(engine, config, min(MAX_CHOICES, self.admission.capacity))
        if engine.intake.grammars:
            engine.intake.grammars.warm_up()
        # Each kind of heavy work has threads of its own, so that it delays only its like.
        self._small_bodies = ThreadPoolExecutor(4, "server-small-bodies")
        self._large_bodies = ThreadPoolExecutor(2, "server-large-bodies")
        self._large_replies = ThreadPoolExecutor(2, "server-large-replies")
        self._grammars = ThreadPoolExecutor(self.max_connections, "server-grammars")
        self.adapter_updates = ThreadPoolExecutor(1, "server-adapters")

    async def read(self, reader: Reader, raw: bytes, threads: Executor | None = None) -> Reply | bytes:
        """Parse and tokenise a body, off the event loop."""
        threads = threads or (self._large_bodies if len(raw) > _LARGE_BODY_BYTES else self._small_bodies)
        return await asyncio.wrap_future(threads.submit(reader, raw))

    async def compile(self, reply: Reply) -> None:
        """Only a request with a grammar that is new to the server waits here."""
        for request in reply.requests:
            if not request.compiled:
                await asyncio.wrap_future(self._grammars.submit(request.compile))

    async def render(self, write: Callable[[Sequence[Piece]], bytes], pieces: Sequence[Piece]) -> bytes:
        """Log-probabilities are what makes a reply costly to write."""
        scores = sum(len(each.logprobs) + each.is_first * len(each.request.prompt_logprobs) for each in pieces)
        if scores > _LARGE_REPLY_SCORES:
            return await asyncio.wrap_future(self._large_replies.submit(write, pieces))
        return write(pieces)
