import pytest
import torch
from oracle import GREEDY, OPTIONS, prompt
from tiny_models import FAMILIES

from engine import LLM, SamplingParams
from engine.layers.mlp import MLP
from engine.native import loader
from engine.runner.replays import STEADY_STEPS


def generate(folder, prompts, params, **options):
    with LLM(folder, **{**OPTIONS, **options}, device="cpu", num_kv_blocks=64) as llm:
        return [result.outputs[0].logprobs for result in llm.generate(prompts, params, use_tqdm=False)]


@pytest.mark.parametrize(("family", "dtype"), [*((family, "float32") for family in FAMILIES), ("llama", "bfloat16")])
def test_replayed_steps_give_the_bits_of_eager_ones(checkpoint, family, dtype):
    """Sequences cross the edges of blocks and windows, and one takes another's row in the same recording."""
    prompts = [prompt(length) for length in (12, 25, 3)]
    params = [SamplingParams(**GREEDY, max_tokens=count) for count in (8, 24, 9)]
    request = checkpoint(family)[0], prompts, params
    options = {"dtype": dtype, "max_num_seqs": 2}
    assert generate(*request, **options) == generate(*request, **options, enforce_eager=True)


@pytest.mark.parametrize(("eager", "steps"), [(False, 1 + STEADY_STEPS), (True, 20)])
def test_steady_steps_bypass_the_layers_unless_eager(checkpoint, monkeypatch, eager, steps):
    calls, call = [], MLP.__call__
    monkeypatch.setattr(MLP, "__call__", lambda self, x: calls.append(self) or call(self, x))
    generate(checkpoint("llama")[0], prompt(5), SamplingParams(**GREEDY, max_tokens=20), enforce_eager=eager)
    assert calls.count(calls[0]) == steps


def test_all_of_llamas_layers_replay_as_one_call(checkpoint, monkeypatch):
    loader.load("cpu")
    runs, replay = [], torch.ops.pinion.replay.default
    monkeypatch.setattr(torch.ops.pinion.replay, "default", lambda calls: runs.append(len(calls)) or replay(calls))
    generate(checkpoint("llama")[0], prompt(5), SamplingParams(**GREEDY, max_tokens=2 + STEADY_STEPS))
    assert len(runs) == 1
