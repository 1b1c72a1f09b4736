"""Puts a workload on a running server, as streamed requests. It needs only the standard library."""

import http.client
import itertools
import json
import secrets
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any
from urllib.parse import urlsplit

from engine.bench.workloads import GREEDY, Job, Rates, Workload
from engine.errors import ConfigError, EngineError

_SILENCE_SECONDS = 3600
_PERCENTILES = (50, 90, 99)

Offline = Callable[[Workload, int], float]
"""Runs a workload with a seed, and gives tokens a second."""


@dataclass(frozen=True)
class Timing:
    """One request."""

    chunks: list[float]
    """Seconds from its start to each chunk of output."""
    tokens: int
    cached_tokens: int


class Client:
    def __init__(self, base_url: str, model: str, api_key: str | None) -> None:
        try:
            self._url = urlsplit(base_url)
            usable = (
                self._url.scheme in ("http", "https")
                and (self._url.hostname or "").encode("idna")
                and self._url.port != 0
            )
        except ValueError:
            usable = False
        if not usable or not base_url.isascii():
            raise ConfigError(f"--base-url must look like http://127.0.0.1:8000, not {base_url!r}.")
        self._path = self._url.path.rstrip("/").removesuffix("/v1") + "/v1/completions"
        self._model = model
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )

    def complete(self, job: Job, sampling: Mapping[str, Any] = GREEDY) -> Timing:
        body = {"model": self._model, "prompt": job.prompt, "max_tokens": job.output_length, "ignore_eos": True}
        # Explicit, because a server fills in the model's own defaults.
        body |= {"top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1, **sampling}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        connect = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        start = time.perf_counter()
        try:
            with closing(connect(str(self._url.hostname), self._url.port, timeout=_SILENCE_SECONDS)) as connection:
                connection.request("POST", self._path, json.dumps(body).encode(), self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    raise EngineError(f"The server answered {response.status}: {response.read(500).decode('latin-1')}")
                # Parsed afterwards, since this process may share its cores with the server.
                arrivals = [(time.perf_counter() - start, data) for data in iter(response.read1, b"")]
        except (OSError, http.client.HTTPException) as error:
            raise EngineError(f"{self._url.geturl()} did not answer: {error}. Is `engine serve` running?") from None
        return _timing(arrivals, job.output_length)


def _timing(arrivals: Sequence[tuple[float, bytes]], expected: int) -> Timing:
    chunks, last, rest = [], {}, b""
    for seconds, data in arrivals:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                last = json.loads(line.removeprefix(b"data: "))
                chunks += [seconds] if last.get("choices") else []
    usage = last.get("usage") or {}
    if usage.get("completion_tokens") != expected:
        raise EngineError(f"A stream ended without its {expected} tokens. Its last event was {last}.")
    return Timing(chunks, expected, (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0))


def measure(
    client: Client, workload: Workload, repeats: int, concurrency: int | None, offline: Offline | None
) -> dict[str, Any]:
    """One warm-up, then the timed runs. Offline runs alternate with them, so that both meet the same noise."""
    # Not fixed, or a second measurement would find its prompts in the server's prefix cache.
    first_seed = secrets.randbits(48)
    served, alone, timings = [], [], []
    for run in range(repeats + 1):
        rate, each = _run_once(client, workload, first_seed + run, concurrency)
        served.append(rate)
        timings += each if run else []
        if offline:
            alone.append(offline(workload, first_seed + run))
    row: dict[str, Any] = asdict(Rates.of(served[1:]))
    row |= {"cached_tokens": sum(each.cached_tokens for each in timings), "latency_seconds": _latencies(timings)}
    if offline:
        shares = [rate / other for rate, other in zip(served[1:], alone[1:], strict=True)]
        row |= {"offline": asdict(Rates.of(alone[1:])), "share_of_offline": statistics.median(shares)}
    return row


def _run_once(client: Client, workload: Workload, seed: int, concurrency: int | None) -> tuple[float, list[Timing]]:
    """Tokens a second, and each request's timing."""
    jobs = workload.jobs(seed)
    structure = {"structured_outputs": {"json": workload.schema}} if workload.schema else {}
    if prefix := workload.prefix():
        client.complete(Job(prefix, 1))
    pool = ThreadPoolExecutor(concurrency or len(jobs))
    try:
        start = time.perf_counter()
        timings = list(pool.map(client.complete, jobs, itertools.repeat({**workload.sampling, **structure})))
        seconds = time.perf_counter() - start
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return workload.counted_tokens() / seconds, timings


def _latencies(timings: Sequence[Timing]) -> dict[str, Any]:
    """Percentiles, in seconds. A workload of single tokens has none between tokens."""
    samples = {
        "first_token": [each.chunks[0] for each in timings],
        "per_token": [(each.chunks[-1] - each.chunks[0]) / (each.tokens - 1) for each in timings if each.tokens > 1],
        "between_chunks": [b - a for each in timings for a, b in itertools.pairwise(each.chunks)],
        "request": [each.chunks[-1] for each in timings],
    }
    return {name: _percentiles(values) for name, values in samples.items() if values}


def _percentiles(values: list[float]) -> dict[str, float]:
    cuts = statistics.quantiles(values, n=100, method="inclusive") if len(values) > 1 else values * 99
    return {f"p{percent}": cuts[percent - 1] for percent in _PERCENTILES}
