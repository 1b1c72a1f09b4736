"""Times each native kernel at the shapes of the benchmark models.

Usage: python benchmarks/kernels.py [--device cpu|cuda] [--dtype bfloat16] [--match TEXT]
"""

import argparse
import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch

from engine.layers.formats.dense import DenseMatrix
from engine.layers.formats.matrix import Matrix
from engine.layers.formats.narrow_cuda import cuda_matrix
from engine.layers.formats.rounding import round_weights
from engine.native import loader, ops
from engine.native.experts import Gate, Routing, route, sum_experts

Form = Literal["native", "torch", "fp8", "int8", "int4"]

BLOCK_SIZE = 16
VOCABULARY = 128_256
# The temperature, top_p, min_p and top_k.
FILTERS = {"greedy": None, "unfiltered": (0.7, 1, 0, 0), "top_p": (0.7, 0.9, 0, 0), "top_k top_p": (0.7, 0.8, 0, 20)}


@dataclass(frozen=True)
class Model:
    name: str
    heads: int
    kv_heads: int
    head_size: int
    intermediate_size: int


@dataclass(frozen=True)
class Job:
    call: Callable[[], Any]
    size: int  # The bytes that the kernel must read or write.
    flops: int = 0


MODELS = {
    "cpu": [Model("smollm2-135m", 9, 3, 64, 1536)],
    "cuda": [
        Model("llama-8b", 32, 8, 128, 14336),
        Model("llama-1b", 32, 8, 64, 8192),
        Model("gemma3-12b", 16, 8, 256, 15360),
    ],
}


def attention(model: Model, queries: int, lengths: list[int]) -> Job:
    """Blocks are scattered, and the table is wider than needed, as in a server that has run for a while."""
    counts = [-(-length // BLOCK_SIZE) for length in lengths]
    keys, values = torch.randn(2, sum(counts), BLOCK_SIZE, model.kv_heads, model.head_size)
    table = torch.zeros(len(lengths), max(512, *counts), dtype=torch.int32)
    table[torch.arange(table.shape[1]) < torch.tensor(counts)[:, None]] = torch.randperm(sum(counts)).int()
    q = torch.randn(queries * len(lengths), model.heads, model.head_size)
    starts = queries * torch.arange(len(lengths) + 1, dtype=torch.int32)
    call = functools.partial(
        ops.paged_attention, q, keys, values, table, starts, torch.tensor(lengths, dtype=torch.int32),
        num_decodes=len(lengths) if queries == 1 else 0, max_query_len=queries, scale=model.head_size**-0.5,
    )  # fmt: skip
    pairs = sum(queries * length - queries * (queries - 1) // 2 for length in lengths)
    size = 2 * q.nbytes + 2 * sum(lengths) * keys[0, 0].nbytes
    return Job(call, size, 4 * pairs * model.heads * model.head_size)


def rms_norm(model: Model, tokens: int) -> Job:
    x, residual = torch.randn(2, tokens, model.heads * model.head_size)
    return Job(functools.partial(ops.rms_norm, x, torch.randn(x.shape[1]), 1e-5, residual=residual), 4 * x.nbytes)


def rope_write_kv(model: Model, tokens: int) -> Job:
    fused = torch.randn(tokens, model.heads + 2 * model.kv_heads, model.head_size)
    q, k, v = fused.split_with_sizes([model.heads, model.kv_heads, model.kv_heads], 1)
    keys, values = torch.randn(2, tokens // BLOCK_SIZE + 1, BLOCK_SIZE, model.kv_heads, model.head_size)
    positions = torch.arange(tokens, dtype=torch.int32)
    angles = torch.randn(tokens, model.head_size // 2, dtype=torch.float32)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    call = functools.partial(ops.rope_write_kv, q, k, v, positions, cos_sin, keys, values, positions)
    return Job(call, 2 * fused.nbytes)


def gated_activation(model: Model, tokens: int) -> Job:
    x = torch.randn(tokens, 2 * model.intermediate_size)
    return Job(functools.partial(ops.gated_activation, x, "silu"), x.nbytes * 3 // 2)


class TorchMatrix(DenseMatrix):
    def product(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.weight)

    gated = Matrix.gated


def matrix(outputs: int, inputs: int, form: Form) -> Matrix:
    weight = 0.02 * torch.randn(outputs, inputs)
    if form == "native" or form == "torch":
        return DenseMatrix(weight) if form == "native" else TorchMatrix(weight)
    return cuda_matrix(round_weights(weight, form), weight.dtype)


def head(model: Model, tokens: int, form: Form) -> Job:
    size = model.heads * model.head_size
    logits = matrix(VOCABULARY, size, form)
    return Job(functools.partial(logits, torch.randn(tokens, size)), logits.nbytes)


def layer(model: Model, tokens: int, form: Form) -> Job:
    """A decoder layer's kernels in order, at 256 tokens of context. They overlap, so this is less than their sum."""
    size, inner = model.heads * model.head_size, model.intermediate_size
    shapes = (size + 2 * model.kv_heads * model.head_size, size), (size, size), (2 * inner, size), (size, inner)
    qkv, out, up, down = (matrix(*shape, form) for shape in shapes)
    x, residual = torch.randn(2, tokens, size)
    scale, attend, rotate = torch.randn(size), attention(model, 1, [256] * tokens), rope_write_kv(model, tokens)

    def call() -> None:
        qkv(ops.rms_norm(x, scale, 1e-5, residual=residual))
        rotate.call()
        y = out(attend.call().flatten(1))
        down(up.gated(ops.rms_norm(y, scale, 1e-5, residual=residual), "silu"))

    return Job(call, attend.size + sum(each.nbytes for each in (qkv, out, up, down)))


def mixture(tokens: int) -> Job:
    """A block of qwen3-30b-a3b's experts, from the router to the sum."""
    routing, size, inner = Routing(128, 8), 2048, 768
    shapes = (routing.experts, size), (routing.experts * 2 * inner, size), (routing.experts * size, inner)
    router, up, down = (DenseMatrix(torch.randn(shape).mul_(0.02)) for shape in shapes)
    x = torch.randn(tokens, size)

    def call() -> torch.Tensor:
        routes = route(router(x), routing, range(routing.experts))
        hidden = up.grouped(x, routes.groups, Gate("silu"))
        sum_experts(down.grouped(hidden, routes.groups._replace(sources=None), None), routes)
        return routes.choices

    each = 3 * size * inner
    return Job(call, len(call().unique()) * each * x.itemsize, 2 * tokens * routing.top * each)


def sample(tokens: int, filters: tuple[float, float, float, int] | None) -> Job:
    x = 2 * torch.randn(tokens, VOCABULARY)
    rows = [(seed, *filters) for seed in range(tokens)] if filters else []
    settings = torch.tensor(np.array(rows, ops.SAMPLING).view(np.int32)).view(tokens, -1) if filters else None
    return Job(functools.partial(ops.sample, x, settings), x.nbytes)


def penalise(tokens: int) -> Job:
    x, counts = torch.randn(tokens, VOCABULARY).float(), (torch.rand(tokens, VOCABULARY) < 0.002).int()
    penalties = np.array([(slot, 1.05, 0, 0) for slot in range(tokens)], ops.PENALTIES).view(np.int32)
    return Job(functools.partial(ops.penalise, x, counts, torch.tensor(penalties).view(tokens, -1)), counts.nbytes)


def score(tokens: int, top: int) -> Job:
    x = 2 * torch.randn(tokens, VOCABULARY)
    return Job(functools.partial(ops.score, x, torch.zeros(tokens, dtype=torch.int32), top), x.nbytes)


def table(model: Model, on_gpu: bool) -> Iterator[tuple[str, Callable[[], Job]]]:
    decodes = [(1, 256), (1, 4096), (1, 32768), (8, 1024), (32, 1024)] if on_gpu else [(1, 128), (1, 4096), (16, 192)]
    for batch, length in decodes:
        yield f"decode {batch} x {length}", functools.partial(attention, model, 1, [length] * batch)
    if on_gpu:
        for batch in (64, 140, 256):
            lengths = random.Random(0).choices(range(100, 1600), k=batch)
            yield f"decode {batch} x 100..1600", functools.partial(attention, model, 1, lengths)
    prefills = [(1, 128), (16, 512), (1, 4096), (4, 4096), (1, 16384)] if on_gpu else [(1, 512), (16, 128), (1, 4096)]
    for batch, length in prefills:
        yield f"prefill {batch} x {length}", functools.partial(attention, model, length, [length] * batch)
    for kernel in (rms_norm, rope_write_kv, gated_activation):
        for tokens in (1, 256, 8192) if on_gpu else (1, 512):
            yield f"{kernel.__name__} {tokens}", functools.partial(kernel, model, tokens)
    for form in get_args(Form) if on_gpu else []:
        for tokens in (1, 4, 16, 64, 256):
            yield f"layer {tokens} {form}", functools.partial(layer, model, tokens, form)
        for tokens in (1, 16):
            yield f"head {tokens} {form}", functools.partial(head, model, tokens, form)
    for tokens in (1, 256) if on_gpu else (1, 16):
        for name, filters in FILTERS.items():
            yield f"sample {tokens} {name}", functools.partial(sample, tokens, filters)
        yield f"penalise {tokens}", functools.partial(penalise, tokens)
        for top in (5, 100):
            yield f"score {tokens} top {top}", functools.partial(score, tokens, top)


def time_on_cpu(make: Callable[[], Job]) -> tuple[Job, list[float]]:
    job, samples = make(), list[float]()
    job.call()
    while len(samples) < 7 or sum(samples) < 0.2:
        start = time.perf_counter()
        job.call()
        samples.append(time.perf_counter() - start)
    return job, samples


def time_on_gpu(make: Callable[[], Job]) -> tuple[Job, list[float]]:
    """Replays a graph that takes turns among copies of the inputs, so that large ones come from memory, not L2."""
    jobs = [make()]
    jobs += [make() for _ in range(min(31, 2**30 // jobs[0].size))]
    jobs[0].call()
    graph, calls = torch.cuda.CUDAGraph(), 32
    with torch.cuda.graph(graph):
        for i in range(calls):
            jobs[i % len(jobs)].call()
    samples = []
    for _ in range(8):
        start, end = torch.Event("cuda", enable_timing=True), torch.Event("cuda", enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3 / calls)
    return jobs[0], samples[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=MODELS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], help="default: bfloat16 on a GPU")
    parser.add_argument("--match", default="", help="run only the rows whose name holds this text")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    loader.load(args.device)
    torch.set_default_dtype(getattr(torch, args.dtype or ("bfloat16" if on_gpu else "float32")))
    machine = torch.cuda.get_device_name() if on_gpu else f"{ops.cpu_isa()}, {torch.get_num_threads()} threads"
    print(f"{machine}, {torch.get_default_dtype()}\n{'':38}{'median us':>10}{'IQR':>6}{'GB/s':>7}{'GFLOP/s':>9}")
    rows = {f"{model.name} {row}": make for model in MODELS[args.device] for row, make in table(model, on_gpu)}
    for tokens in (1, 16, 128, 1024, 8192) if on_gpu else ():
        rows[f"qwen3-30b-a3b mixture {tokens}"] = functools.partial(mixture, tokens)
    for name, make in rows.items():
        if args.match not in name:
            continue
        with torch.inference_mode():
            job, samples = (time_on_gpu if on_gpu else time_on_cpu)(functools.partial(on_device, args.device, make))
        low, median, high = statistics.quantiles(samples)
        rates = f"{job.size / median / 1e9:7.0f}" + (f"{job.flops / median / 1e9:9.0f}" if job.flops else "")
        print(f"{name:38}{median * 1e6:10.1f}{(high - low) / median:6.0%}{rates}", flush=True)


def on_device(device: str, make: Callable[[], Job]) -> Job:
    # Kept apart from the timed calls, which a default device would slow down.
    with torch.device(device):
        return make()


if __name__ == "__main__":
    main()
