"""What all requests share."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor

from engine.loop.core import Engine
from engine.server.admission import Admission
from engine.server.api.readers import Readers
from engine.server.api.replies import Progress, Reply
from engine.server.config import MAX_CHOICES, ServerConfig
from engine.server.connections import connection_limit
from engine.server.driver import Driver
from engine.server.metrics import Metrics

_LARGE_BODY_BYTES = 256 * 1024
_LARGE_REPLY_SCORES = 512

Reader = Callable[[bytes], Reply | bytes]
"""From a body to a reply that is still to be generated, or to a finished one's JSON."""


class Service:
    def __init__(self, engine: Engine, config: ServerConfig, loop: asyncio.AbstractEventLoop) -> None:
        self.config, self.limits = config, engine.limits
        self.max_connections = connection_limit(config.max_connections)
        self.failed, self.intake = False, engine.intake
        self.admission = Admission(
            engine.limits.max_num_seqs + config.max_queue_length, self.max_connections, config.max_body_size
        )
        self.metrics = Metrics(engine, config.names[0] if config.enable_vllm_metrics else None)
        self.metrics.open.set_function(lambda: self.admission.taken)
        self.driver = Driver(engine, self.metrics, loop)
        self.readers = Readers(engine, config, min(MAX_CHOICES, self.admission.capacity))
        self.read_completion, self.read_chat = self.readers.completion, self.readers.chat
        self.require_model = self.readers.models.require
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

    async def render(self, reply: Reply, news: Mapping[int, Progress]) -> bytes:
        render = reply.events if reply.streamed else reply.whole
        if reply.scores_due(news) > _LARGE_REPLY_SCORES:
            return await asyncio.wrap_future(self._large_replies.submit(render, news))
        return render(news)
