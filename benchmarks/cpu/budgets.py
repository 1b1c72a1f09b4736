"""Measures what the CPU path spends beside its arithmetic: on Python, between ranks and threads, and as jobs grow."""

import argparse
import itertools
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.cpu.contestants import MODEL, WIDTHS, pinion, rate
from engine import LLM
from engine.bench.workloads import WORKLOADS, Workload
from engine.checkpoints.files import ModelFiles, weight_files
from engine.config import BLOCK_SIZE
from engine.models.settings import read_settings
from engine.native import ops
from engine.scheduling.block_pool import BlockPool

RANKS_MODEL = "openai-community/gpt2"
WARM_UP = Workload(1, (16, 16), (8, 8))
THREADS_MODEL = Path(__file__).parents[1] / "models" / "llama-1b"
THREADS = (2, 8, 16)
# Short, so that two threads get through them.
THREADS_WORKLOADS = {
    "decode": Workload(1, (1, 1), (16, 16)),
    "batch": Workload(16, (1, 1), (8, 8)),
    "prefill": Workload(1, (192, 192), (1, 1)),
}
MIB = 2**20


def overhead() -> None:
    """The share of a decode step that is spent outside the replayed layers and the head's product."""
    spans: list[tuple[float, float]] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            spans.append((start, time.perf_counter()))
            return result

        return call

    with _load(MODEL) as llm:
        replay = torch.ops.pinion.replay
        with mock.patch.object(replay, "default", timed(replay.default)):
            rate(pinion(llm), WARM_UP, 0)
        spans.clear()
        with mock.patch.object(ops, "packed_linear", timed(ops.packed_linear)):
            rate(pinion(llm), WORKLOADS["cpu-decode"], 1)
    # The last 100 steps, each of a replay and a product.
    steps = list(zip(spans[-202::2], spans[-201::2], spans[-200::2], strict=False))
    whole = statistics.median(following[0] - layers[0] for layers, _, following in steps)
    outside = statistics.median(head[0] - layers[1] + following[0] - head[1] for layers, head, following in steps)
    print(
        f"cpu-decode: {outside * 1e3:.2f} ms of a {whole * 1e3:.2f} ms step is outside kernels ({outside / whole:.1%})"
    )


def ranks() -> None:
    """Two ranks against one that has all their threads."""
    with _load(RANKS_MODEL) as one, _load(RANKS_MODEL, tensor_parallel_size=2) as two:
        for llm in (one, two):
            rate(pinion(llm), WARM_UP, 0)
        for seed in (1, 2):
            alone, split = (rate(pinion(llm), WORKLOADS["cpu-batch"], seed) for llm in (one, two))
            print(f"cpu-batch, gpt2: one rank {alone:.1f} tokens a second, two ranks {split:.1f} ({split / alone:.0%})")


def threads() -> None:
    """Each width on a 1B shape with dummy weights, at those of 2, 8 and 16 threads that the machine has."""
    most, seeds = torch.get_num_threads(), itertools.count()
    counts = [count for count in THREADS if count <= most] or [most]
    print(f"tokens a second with {', '.join(map(str, counts))} threads, as the best of a few runs, on {ops.cpu_isa()}")
    for name, width in WIDTHS.items():
        torch.set_num_threads(most)
        with _load(str(THREADS_MODEL), load_format="dummy", num_kv_blocks=256, **width.options) as llm:
            rate(pinion(llm), WARM_UP, 0)
            for label, workload in THREADS_WORKLOADS.items():
                rates = []
                for count in counts:
                    torch.set_num_threads(count)
                    rates.append(max(rate(pinion(llm), workload, next(seeds)) for _ in range(1 + count // 8)))
                print(f"{name:9}{label:8}", *(f"{value:8.1f}" for value in rates), flush=True)


def growth() -> None:
    """Time and peak memory at one and ten times the prompt and the batch, each in a new process."""
    prefill, batch = WORKLOADS["cpu-prefill"], WORKLOADS["cpu-batch"]
    longer = replace(prefill, prompt_lengths=(10 * prefill.prompt_lengths[0],) * 2)
    files = ModelFiles(MODEL)
    files.fetch_weights()
    config, stored = read_settings(files.folder).text, sum(path.stat().st_size for path in weight_files(files.folder))
    print("requests  prompt  output  seconds   GFLOP  GFLOP/s  KV MiB  peak MiB  (peak - KV) / checkpoint")
    for workload in (WORKLOADS["cpu-decode"], prefill, longer, batch, replace(batch, requests=10 * batch.requests)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak, cache = pool.submit(_time_and_peak, workload).result()
        operations = _operations(config, workload)
        print(
            f"{workload.requests:8}{workload.prompt_lengths[0]:8}{workload.output_lengths[0]:8}{seconds:9.2f}"
            f"{operations / 1e9:8.0f}{operations / 1e9 / seconds:9.0f}{cache / MIB:8.0f}{peak / MIB:10.0f}"
            f"{(peak - cache) / stored:8.2f}"
        )


def _time_and_peak(workload: Workload) -> tuple[float, int, int]:
    """Seconds, peak bytes, and the bytes of the KV blocks that were used.

    The peak includes loading, and is counted from what this process held once it had imported its libraries.
    """
    config = read_settings(ModelFiles(MODEL).folder).text  # transformers imports most of what it needs only now.
    imported = _memory("VmRSS")
    used, allocate = set(), BlockPool.allocate

    def counted(pool: BlockPool) -> int:
        used.add(block := allocate(pool))
        return block

    with _load(MODEL) as llm, mock.patch.object(BlockPool, "allocate", counted):
        seconds = workload.counted_tokens() / rate(pinion(llm), workload, 0)
    token_bytes = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 4
    return seconds, _memory("VmHWM") - imported, len(used) * BLOCK_SIZE * token_bytes


def _operations(config: Any, workload: Workload) -> int:
    """The floating-point operations of a Llama on this workload."""
    size, layers, kv_size = config.hidden_size, config.num_hidden_layers, config.num_key_value_heads * config.head_dim
    query_size, outputs = config.num_attention_heads * config.head_dim, workload.output_lengths[0]
    tokens = workload.prompt_lengths[0] + outputs - 1
    products = tokens * layers * size * (2 * query_size + 2 * kv_size + 3 * config.intermediate_size)
    attention = layers * query_size * tokens * (tokens + 1)
    return int(workload.requests * 2 * (products + attention + outputs * size * config.vocab_size))


def _memory(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def _load(model: str, **options: Any) -> LLM:
    return LLM(model, device="cpu", skip_tokenizer_init=True, **options)


def main() -> None:
    parts = {part.__name__: part for part in (overhead, ranks, threads, growth)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu.budgets", description=__doc__)
    parser.add_argument("part", choices=parts, help=" ".join(f"{name}: {part.__doc__}" for name, part in parts.items()))
    parts[parser.parse_args().part]()


if __name__ == "__main__":
    main()
