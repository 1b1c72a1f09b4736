from array import array

import pytest
import torch
import transformers as tf

from engine import SamplingParams
from engine.native import loader
from engine.runner.sampler import Sampler
from engine.scheduling.plan import Draw


@pytest.fixture(autouse=True)
def _kernels(device):
    loader.load(device)


LOGITS = 2 * torch.randn(12, generator=torch.Generator().manual_seed(0))
DRAWS = 20_000


def frequencies(device, **fields):
    """Each is drawn in a batch with other settings."""
    params = SamplingParams(**fields)
    draws = [Draw(params, seed) for seed in range(DRAWS)] + [Draw(SamplingParams(top_k=1)), Draw(SamplingParams())]
    tokens = Sampler(torch.device(device))(LOGITS.to(device).expand(len(draws), -1), draws)
    return tokens[:DRAWS].cpu().bincount(minlength=len(LOGITS)) / DRAWS


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 3.0, "top_k": 4},
        {"temperature": 3.0, "top_k": 1000},
        {"temperature": 3.0, "top_p": 0.7},
        {"temperature": 3.0, "top_p": 1e-9},
        {"temperature": 3.0, "min_p": 0.3},
        {"temperature": 4.0, "top_k": 8, "top_p": 0.8, "min_p": 0.2},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_gives(device, fields):
    warpers = {
        "temperature": tf.TemperatureLogitsWarper,
        "top_k": tf.TopKLogitsWarper,
        "top_p": tf.TopPLogitsWarper,
        "min_p": tf.MinPLogitsWarper,
    }
    scores = LOGITS[None]
    for name, value in fields.items():
        scores = warpers[name](value)(None, scores)
    expected, actual = scores[0].softmax(0), frequencies(device, **fields)
    assert not actual[expected == 0].any()
    torch.testing.assert_close(actual, expected, atol=0.012, rtol=0)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, 0),
        ({"presence_penalty": 0.9}, 0),
        ({"presence_penalty": 1.1}, 1),  # Token 1 is only in the prompt, which this penalty does not count.
        ({"frequency_penalty": 0.4}, 0),
        ({"frequency_penalty": 0.6}, 1),
        ({"repetition_penalty": 1.9}, 0),
        ({"repetition_penalty": 2.1}, 2),
        ({"repetition_penalty": 2.0, "logit_bias": {0: -5.0, 1: -5.0, 2: -3.5, 3: -100}}, 2),
        ({"logit_bias": {3: 3.5}}, 3),
    ],
    ids=str,
)
def test_penalties_and_bias_move_the_greedy_token(device, fields, expected):
    logits = torch.tensor([[4.0, 3.0, 2.0, 1.0]] * 2, device=device)
    params = SamplingParams(temperature=0, **fields)
    draws = [Draw(SamplingParams(temperature=0)), Draw(params, history=(array("i", [1, 0, 0]), 1))]
    assert Sampler(torch.device(device))(logits, draws).tolist() == [0, expected]
    assert logits[1].tolist() == [4, 3, 2, 1]


def test_a_ban_beats_a_bias(device):
    draw = Draw(SamplingParams(temperature=0, logit_bias={0: 100}), banned=frozenset({0}))
    assert Sampler(torch.device(device))(torch.tensor([[2.0, 1.0, 0.0]], device=device), [draw]).tolist() == [1]


def test_the_device_counts_each_slots_draws_and_a_new_history_replaces_them(device):
    sampler, logits = Sampler(torch.device(device)), torch.tensor([[4.0, 3.0, 2.1, 0.0]] * 2, device=device)
    plain, params = Draw(SamplingParams(temperature=0)), SamplingParams(temperature=0, frequency_penalty=1.5)

    def tokens(slot, *drawn):
        history = (array("i", [3, *drawn]), 1) if drawn else None
        return sampler(logits, [plain, Draw(params, history=history, penalty_slot=slot)]).tolist()

    assert [tokens(0, 3), tokens(0), tokens(5, 0, 1), tokens(0), tokens(0)] == [[0, n] for n in (0, 1, 0, 0, 2)]
    assert tokens(0, 1) == [0, 0]


def test_a_top_k_beyond_any_vocabulary_keeps_all(device):
    assert frequencies(device, temperature=100, top_k=2**40).all()
