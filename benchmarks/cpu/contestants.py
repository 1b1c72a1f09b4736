"""The three programs behind one interface: greedy tokens for a list of jobs."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from engine import LLM, SamplingParams
from engine.bench.workloads import Job, Workload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Generate = Callable[[Sequence[Job]], list[list[int]]]


class Width(NamedTuple):
    options: Mapping[str, Any]
    peers: tuple[str, ...]
    """llama.cpp's file types, of which the faster on a workload counts."""


WIDTHS = {
    "float32": Width({}, ("F16",)),
    "bfloat16": Width({"dtype": "bfloat16"}, ("BF16", "F16")),
    "int8": Width({"quantization": "int8"}, ("Q8_0",)),
    "int4": Width({"quantization": "int4"}, ("Q4_0",)),
}


def pinion(llm: LLM) -> Generate:
    def generate(jobs: Sequence[Job]) -> list[list[int]]:
        params = [SamplingParams(temperature=0, max_tokens=job.output_length, ignore_eos=True) for job in jobs]
        results = llm.generate([{"prompt_token_ids": job.prompt} for job in jobs], params, use_tqdm=False)
        return [result.outputs[0].token_ids for result in results]

    return generate


def transformers(model: Any) -> Generate:
    """The jobs must all have the same lengths."""

    def generate(jobs: Sequence[Job]) -> list[list[int]]:
        prompts, count = torch.tensor([job.prompt for job in jobs]), jobs[0].output_length
        options = {"do_sample": False, "max_new_tokens": count, "min_new_tokens": count}
        tokens = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
        outputs: list[list[int]] = tokens[:, -count:].tolist()
        return outputs

    return generate


def rate(generate: Generate, workload: Workload, seed: int) -> float:
    """Tokens a second over the whole call."""
    jobs = workload.jobs(seed)
    start = time.perf_counter()
    outputs = generate(jobs)
    seconds = time.perf_counter() - start
    if [len(output) for output in outputs] != [job.output_length for job in jobs]:
        raise RuntimeError("A run produced other lengths than its workload asks for.")
    return workload.counted_tokens() / seconds
