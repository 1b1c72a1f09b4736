"""Compares the engine's results with eager transformers."""

import copy
import random

import torch

from engine import SamplingParams

TOLERANCE = 1e-4
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 3}
# Small steps and a small cache, so that prompts are cut into chunks and share their steps with decodes.
OPTIONS = {"dtype": "float32", "skip_tokenizer_init": True, "max_num_batched_tokens": 48, "max_num_seqs": 8}


def prompt(length, seed=0):
    return {"prompt_token_ids": random.Random(f"{length} {seed}").choices(range(3, 256), k=length)}


def mixed_batch():
    """Lengths on both sides of a block's edge and of the window. Every other prompt is scored."""
    lengths = (1, 15, 16, 17, 70, 101)
    params = [SamplingParams(**GREEDY, max_tokens=20 - i, prompt_logprobs=2 if i % 2 else None) for i in range(6)]
    return [prompt(length) for length in lengths], params


def logprobs(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].float().log_softmax(-1)


def worst_error(model, results):
    """Over every reported log-probability, and for each rank reported, the one that transformers has at that rank."""
    worst = 0.0
    for result in results:
        for output in result.outputs:
            tokens = result.prompt_token_ids + output.token_ids
            reported = (result.prompt_logprobs or [None] * len(result.prompt_token_ids)) + output.logprobs
            assert len(reported) == len(tokens)
            for token, entries, expected in zip(tokens[1:], reported[1:], logprobs(model, tokens), strict=False):
                assert entries is None or token in entries
                ordered = expected.sort(descending=True).values
                for other, entry in (entries or {}).items():
                    errors = torch.stack([expected[other], ordered[entry.rank - 1]]) - entry.logprob
                    worst = max(worst, errors.abs().nan_to_num(torch.inf).max().item())
    return worst


def rounding_error(model, results, dtype):
    """How far transformers itself strays on the same tokens in a 16-bit type."""
    narrow = copy.deepcopy(model)
    for parameter in narrow.parameters():
        parameter.data = parameter.data.to(dtype)
    texts = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    return max((logprobs(narrow, tokens) - logprobs(model, tokens)).abs().max().item() for tokens in texts)


def assert_greedy_match(model, results, tolerance=TOLERANCE):
    assert worst_error(model, results) < tolerance
    for output in (output for result in results for output in result.outputs):
        assert all(entries[token].rank == 1 for token, entries in zip(output.token_ids, output.logprobs, strict=True))
