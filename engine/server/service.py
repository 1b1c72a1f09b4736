"""What all requests share."""

from concurrent.futures import ThreadPoolExecutor

from engine.loop.core import Engine
from engine.server.admission import Admission
from engine.server.api.models import Models
from engine.server.config import MAX_CHOICES, ServerConfig
from engine.server.connections import connection_limit
from engine.server.metrics import Metrics


class Service:
    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self.engine, self.config = engine, config
        self.max_connections = connection_limit(config.max_connections)
        self.failed = False
        self.admission = Admission(
            engine.limits.max_num_seqs + config.max_queue_length, self.max_connections, config.max_body_size
        )
        self.metrics = Metrics(engine, config.names[0] if config.enable_vllm_metrics else None)
        self.metrics.open.set_function(lambda: self.admission.taken)
        self.models = Models(engine, config, min(MAX_CHOICES, self.admission.capacity))
        if engine.intake.grammars:
            engine.intake.grammars.warm_up()
        # Each kind of heavy work has threads of its own, so that it delays only its like.
        self.small_bodies = ThreadPoolExecutor(4, "server-small-bodies")
        self.large_bodies = ThreadPoolExecutor(2, "server-large-bodies")
        self.large_replies = ThreadPoolExecutor(2, "server-large-replies")
        self.adapter_updates = ThreadPoolExecutor(1, "server-adapters")
