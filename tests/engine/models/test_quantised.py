"""Quantised checkpoints, and ordinary ones that are rounded as they load, against the float32 models they stand for."""

import copy
import json
import pickle

import pytest
import quantised_models
import torch
import torch.nn.functional as F
import transformers
from oracle import GREEDY, assert_greedy_match, prompt, worst_error
from quantised_models import CASES
from tiny_models import FAMILIES
from torchrun_job import torchrun

from engine import SamplingParams
from engine.layers.formats import arranging
from engine.layers.formats.rounding import round_weights

WIDTHS = ["fp8", "int8", "int4"]
# One of each way to store a matrix. The families' own widths are no multiples of a block, or even of a word.
LAYOUTS = ["fp8 block", "ct w4 asymmetric", "awq", "gptq act-order"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def generate(llm):
    """A prompt in two chunks, all of it scored, and decodes enough for a replay."""
    return llm.generate(prompt(60), SamplingParams(**GREEDY, max_tokens=7, prompt_logprobs=1))


def matrices(llm):
    model = llm._engine.executor.runner.model
    blocks = [model.head, *(block for layer in model.layers for block in (layer.attention, layer.mlp))]
    return [matrix for block in blocks for matrix in block.matrices]


def rounded(model, width):
    model = copy.deepcopy(model)
    tables = {model.get_input_embeddings(), model.get_output_embeddings()}
    seen = set()
    for module in model.modules():
        transposed = isinstance(module, transformers.Conv1D)
        if (transposed or isinstance(module, torch.nn.Linear) or module in tables) and module.weight not in seen:
            seen.add(module.weight)
            if not (module in tables and width == "fp8"):
                weight = module.weight.data.T if transposed else module.weight.data
                codes = round_weights(F.pad(weight, (0, -weight.shape[1] % 32)), "int8" if module in tables else width)
                weight.copy_(codes.dense()[:, : weight.shape[1]])
    return model


@pytest.mark.parametrize("case", CASES)
def test_each_scheme_matches_the_weights_that_it_stands_for(quantised, load, warned, monkeypatch, case):
    monkeypatch.setattr(arranging, "_AT_ONCE", {"cpu": 128 * 100, "cuda": 128 * 100})  # In pieces that cut words.
    folder, model = quantised(case)
    assert_greedy_match(model, generate(load(folder)))
    assert ["static activation scales" in message for message in warned()] == [True] * case.endswith("tensor")


@pytest.mark.parametrize(
    ("family", "case"),
    [
        (family, case) if family == "gpt2" or (family, case) == ("gemma4", "awq") else slow(family, case)
        for family in FAMILIES
        for case in LAYOUTS
    ],
)
def test_every_family_loads_in_every_layout(quantised, load, warned, family, case):
    folder, model = quantised(case, family)
    assert_greedy_match(model, generate(load(folder)))
    assert warned() == []


@pytest.mark.parametrize(
    ("family", "width"),
    [
        (family, width) if family == "llama" or (family, width) == ("gpt2", "int4") else slow(family, width)
        for family in FAMILIES
        for width in WIDTHS
    ],
)
def test_an_ordinary_checkpoint_is_rounded_as_it_loads(checkpoint, load, warned, family, width):
    folder, model = checkpoint(family)
    results = generate(load(folder, quantization=width))
    assert_greedy_match(rounded(model, width), results)
    assert worst_error(model, results) > 0.01
    assert warned() == []


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_several_ranks_hold_the_same_weights_as_one(quantised, checkpoint, device, tmp_path, ranks):
    jobs = [(*quantised(case), None) for case in CASES]
    jobs += [(*quantised(case, family), None) for family in ("gpt2", "llama", "gemma4") for case in LAYOUTS]
    for folder, model in map(checkpoint, ("gpt2", "llama")):
        jobs += [(folder, rounded(model, width), width) for width in WIDTHS]
    arguments = [json.dumps([str(folder), option]) for folder, _, option in jobs]
    job = torchrun(quantised_models.__file__, device, tmp_path / "results", *arguments, ranks=ranks)
    assert job.returncode == 0, job.stderr
    for (_, model, _), results in zip(jobs, pickle.loads((tmp_path / "results").read_bytes()), strict=True):
        assert_greedy_match(model, results)
