"""What /metrics reports."""

import time
from collections.abc import Iterator
from typing import Any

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


class Metrics(Collector):
    def __init__(self, engine: Engine, vllm_model_name: str | None = None) -> None:
        self._engine, self._vllm_model_name = engine, vllm_model_name
        self._kept = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        ours: dict[str, Any] = {"namespace": "pinion", "registry": registry}
        times: dict[str, Any] = {**ours, "unit": "seconds", "buckets": _SECONDS}
        self.first_token = Histogram("time_to_first_token", "From arrival to a prompt's first token.", **times)
        self.next_token = Histogram("time_per_output_token", "From a prompt's output token to its next.", **times)
        self.duration = Histogram("request_duration", "From a request's arrival to a prompt's last token.", **times)
        self.generated = Counter("generation_tokens", "Output tokens of ended sequences.", **ours)
        self.ended = Counter("sequences_ended", "By finish reason.", ["reason"], **ours)
        self.responses = Counter("http_responses", "By status.", ["status"], **ours)
        self.connections = Gauge("connections_open", "Counted against their limit.", **ours)
        self.dropped = Counter("connections_dropped", "By reason.", ["reason"], **ours)
        self.open = Gauge("sequences_open", "Counted against the queue's limit.", **ours)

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

    def collect(self) -> Iterator[Metric]:
        for ours in (*self._kept.collect(), *self._of_the_scheduler()):
            yield ours
            # The same figures again, as autoscalers that were set up for vLLM ask for them.
            for name in _VLLM_NAMES.get(ours.name.removeprefix("pinion_"), ()) if self._vllm_model_name else ():
                theirs = Metric(f"vllm:{name}", ours.documentation, ours.type)
                for sample in ours.samples:
                    labels = sample.labels | {"model_name": str(self._vllm_model_name), "engine": "0"}
                    theirs.add_sample(theirs.name + sample.name.removeprefix(ours.name), labels, sample.value)
                yield theirs

    def _of_the_scheduler(self) -> Iterator[Metric]:
        """Only sizes and counts, which are safe to read while the engine's thread changes them."""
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
