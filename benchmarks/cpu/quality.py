"""Perplexity on one text, for both programs.

The text is the Python language reference, as the standard library holds it for `help()`. It is by the Python Software
Foundation and its contributors, under the PSF licence, and changes a little between releases of Python.
"""

import math
import statistics
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.cpu import llama
from engine import LLM, SamplingParams
from engine.bench.workloads import Job

WINDOWS, WINDOW_TOKENS = 16, 512


def text_windows(folder: Path) -> list[list[int]]:
    """Spread evenly over the text. Every token but a window's first is scored."""
    text = "\n".join(text for _, text in sorted(topics.items()))
    tokens = AutoTokenizer.from_pretrained(folder).encode(text, verbose=False)
    step = len(tokens) // WINDOWS
    return [tokens[index * step :][:WINDOW_TOKENS] for index in range(WINDOWS)]


def pinion(llm: LLM, windows: list[list[int]]) -> float:
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    results = llm.generate([{"prompt_token_ids": window} for window in windows], params, use_tqdm=False)
    logprobs = [
        scores[token].logprob
        for window, result in zip(windows, results, strict=True)
        for token, scores in zip(window, result.prompt_logprobs or [], strict=True)
        if scores is not None
    ]
    return math.exp(-statistics.fmean(logprobs))


def llama_cpp(model: Any, windows: list[list[int]]) -> float:
    with closing(llama.LlamaCpp(model, [Job(windows[0], 1)], torch.get_num_threads(), llama.SETTINGS[0])) as context:
        losses = [
            torch.nn.functional.cross_entropy(torch.from_numpy(context.logits(window[:-1])), torch.tensor(window[1:]))
            for window in windows
        ]
    return math.exp(statistics.fmean(map(float, losses)))
