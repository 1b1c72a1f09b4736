"""Times whole `generate` calls."""

import time
import timeit
from itertools import cycle, islice

import torch

from engine.api.llm import LLM
from engine.bench.workloads import Rates, Workload
from engine.common.sampling_params import SamplingParams
from engine.common.structured_outputs import StructuredOutputsParams
from engine.errors import ConfigError, option
from engine.installation.machine import find_driver


def run_once(llm: LLM, workload: Workload, seed: int) -> float:
    """Tokens a second."""
    jobs = workload.jobs(seed)
    prompts = [{"prompt_token_ids": job.prompt} for job in jobs]
    structure = StructuredOutputsParams(json=workload.schema) if workload.schema else None
    params = [
        SamplingParams(**workload.sampling, structured_outputs=structure, max_tokens=job.output_length, ignore_eos=True)
        for job in jobs
    ]
    adapters = list(islice(cycle(workload.adapters), len(jobs))) or None
    if prefix := workload.prefix():
        each = [{"prompt_token_ids": prefix}] * max(1, len(workload.adapters))
        llm.generate(each, SamplingParams(max_tokens=1), use_tqdm=False, lora_request=list(workload.adapters) or None)
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False, lora_request=adapters)
    seconds = time.perf_counter() - start
    if [len(result.outputs[0].token_ids) for result in results] != [job.output_length for job in jobs]:
        raise ConfigError(f"The workload's sequences exceed {option('max_model_len')}. Raise it, or choose another.")
    return workload.counted_tokens() / seconds


def measure(llm: LLM, workload: Workload, seeds: range) -> Rates:
    """The first seed is the warm-up."""
    return Rates.of([run_once(llm, workload, seed) for seed in seeds][1:])


def memory_bandwidth(device: str) -> float:
    """Bytes a second: a GPU's rated peak, or on a CPU the best of a few reads of a buffer that no cache can hold."""
    if device == "cuda" and (driver := find_driver()):
        return driver.gpus[torch.cuda.current_device()].bandwidth
    buffer = torch.ones(2**27)
    return buffer.nbytes / min(timeit.repeat(buffer.sum, number=1))
