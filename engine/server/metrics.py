"""What /metrics reports."""

import time
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine.loop.core import Engine
from engine.loop.request import Request
from engine.loop.stream import Observer

_SECONDS = [round(digit * 10.0**power, 4) for power in range(-3, 3) for digit in (1, 1.5, 2.5, 4, 6)]
_VLLM_NAMES = {
    "sequences_running": ["num_requests_running"],
    "sequences_waiting": ["num_requests_waiting"],
    "kv_cache_usage_ratio": ["kv_cache_usage_perc", "gpu_cache_usage_perc"],
    "prompt_tokens": ["prompt_tokens", "prefix_cache_queries"],
    "prefix_cache_hit_tokens": ["prefix_cache_hits"],
    "generation_tokens": ["generation_tokens"],
    "preemptions": ["num_preemptions"],
    "drafted_tokens": ["spec_decode_num_draft_tokens"],
    "accepted_tokens": ["spec_decode_num_accepted_tokens"],
    "time_to_first_token_seconds": ["time_to_first_token_seconds"],
    "time_per_output_token_seconds": ["inter_token_latency_seconds", "time_per_output_token_seconds"],
    "request_duration_seconds": ["e2e_request_latency_seconds"],
}


class Metrics:
    def __init__(self, engine: Engine, vllm_model_name: str | None = None) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(scheduler := _SchedulerCollector(engine))

        def seconds(name: str, description: str) -> Histogram:
            return Histogram(f"pinion_{name}_seconds", description, buckets=_SECONDS, registry=registry)

        self.first_token = seconds("time_to_first_token", "From a request's arrival to a prompt's first token.")
        self.next_token = seconds("time_per_output_token", "From one of a prompt's output tokens to the next.")
        self.duration = seconds("request_duration", "From a request's arrival to a prompt's last token.")
        self.generated = Counter("pinion_generation_tokens", "Output tokens of ended sequences.", registry=registry)
        self.ended = Counter("pinion_sequences_ended", "By finish reason.", ["reason"], registry=registry)
        self.responses = Counter("pinion_http_responses", "By status.", ["status"], registry=registry)
        self.connections = Gauge("pinion_connections_open", "Counted against their limit.", registry=registry)
        self.dropped = Counter("pinion_connections_dropped", "By reason.", ["reason"], registry=registry)
        self.open = Gauge("pinion_sequences_open", "Counted against the queue's limit.", registry=registry)
        if vllm_model_name:
            sources = [scheduler, self.first_token, self.next_token, self.duration, self.generated]
            registry.register(_VllmNames(sources, vllm_model_name))

    def observer(self, arrived: float) -> Observer:
        """For the stream of an HTTP call that came at this time."""
        latest: dict[Request, float] = {}

        def observe(request: Request, finished: bool) -> None:
            now = time.monotonic()
            if not (finished and any(each.finish_reason == "abort" for each in request.completions)):
                (self.next_token if request in latest else self.first_token).observe(now - latest.get(request, arrived))
                latest[request] = now
                if finished:
                    self.duration.observe(now - arrived)
            for completion in request.completions if finished else ():
                self.generated.inc(len(completion.tokens))
                self.ended.labels(completion.finish_reason).inc()

        return observe


class _VllmNames(Collector):
    """The same figures again, as autoscalers that were set up for vLLM ask for them."""

    def __init__(self, sources: Sequence[Collector], model_name: str) -> None:
        self._sources, self._labels = sources, {"model_name": model_name, "engine": "0"}

    def collect(self) -> Iterator[Metric]:
        for ours in (metric for source in self._sources for metric in source.collect()):
            for name in _VLLM_NAMES.get(ours.name.removeprefix("pinion_"), ()):
                theirs = Metric(f"vllm:{name}", ours.documentation, ours.type)
                for sample in ours.samples:
                    suffix = sample.name.removeprefix(ours.name)
                    theirs.add_sample(theirs.name + suffix, sample.labels | self._labels, sample.value)
                yield theirs


class _SchedulerCollector(Collector):
    """Reads only sizes and counts, which is safe while the engine's thread changes them."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        scheduler = self._engine.scheduler
        pool, counters = scheduler.blocks.pool, scheduler.counters
        used = pool.num_blocks - pool.num_free
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        yield gauge("pinion_sequences_running", "In the running batch.", len(scheduler.running))
        held = sum(len(share.held) for share in list(self._engine.shares.values()))
        yield gauge("pinion_sequences_waiting", "Queued for a seat or for KV blocks.", len(scheduler.waiting) + held)
        yield gauge("pinion_kv_blocks", "The size of the KV cache.", pool.num_blocks)
        yield gauge("pinion_kv_blocks_used", "Held by sequences; merely cached ones are free.", used)
        yield gauge("pinion_kv_cache_usage_ratio", "The share of blocks that sequences hold.", used / pool.num_blocks)
        yield counter("pinion_prompt_tokens", "Prompt tokens admitted to the batch.", counters.prompt_tokens)
        yield counter("pinion_prefix_cache_hit_tokens", "Those that were cached.", counters.cached_prompt_tokens)
        yield counter("pinion_preemptions", "Sequences put back in the queue for want of blocks.", counters.preemptions)
        yield counter("pinion_drafted_tokens", "Drafts that steps have tried.", counters.drafted_tokens)
        yield counter("pinion_accepted_tokens", "Those that were the token drawn.", counters.accepted_tokens)
