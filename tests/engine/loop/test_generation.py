import copy
import dataclasses
import gc
import json
import math
import pickle

import numpy as np
import pytest
import torch
from oracle import GREEDY, TOLERANCE, assert_greedy_match, mixed_batch, prompt, worst_error
from tiny_models import VOCAB

from engine import EngineError, RequestError, SamplingParams
from engine.layers.mlp import MLP


@pytest.fixture(params=[1, 2], ids=["in turn", "planning ahead"])
def start(request, checkpoint, load):
    def make(family="llama", **options):
        llm = load(checkpoint(family)[0], **options)
        llm._engine.limits = llm._engine.limits._replace(steps_in_flight=request.param)
        return llm

    return make


def tokens_of(llm, *request):
    return [output.token_ids for result in llm.generate(*request) for output in result.outputs]


@pytest.mark.parametrize(("family", "blocks"), [("llama", 9), ("gemma2", 15)])
def test_preemption_changes_no_result(checkpoint, start, family, blocks):
    llm = start(family, num_kv_blocks=blocks)
    assert_greedy_match(checkpoint(family)[1], llm.generate(*mixed_batch()))
    assert llm.get_counters().preemptions > 0
    assert llm._engine.scheduler.blocks.pool.num_free == blocks


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma4"])
def test_prefix_hits_are_counted_and_change_no_result(checkpoint, start, family):
    llm, stem = start(family), prompt(40)["prompt_token_ids"]
    prompts = [{"prompt_token_ids": ids} for ids in ([*stem, 5], [*stem, 6], stem[:32], [9, *stem])]
    results = llm.generate(prompts, SamplingParams(**GREEDY))
    assert [result.num_cached_tokens for result in results] == [0, 32, 16, 0]
    assert (llm.get_counters().cached_prompt_tokens, llm.get_counters().prompt_tokens) == (48, 155)
    assert_greedy_match(checkpoint(family)[1], results)


@pytest.mark.parametrize("family", ["llama", "qwen3-next"])
def test_the_prefix_cache_can_be_emptied_while_a_request_runs(checkpoint, start, family):
    llm = start(family)
    results = llm.stream([prompt(40), prompt(5)], [SamplingParams(**GREEDY, max_tokens=n) for n in (2, 60)])
    next(results)
    assert llm.generate(prompt(40))[0].num_cached_tokens == 32
    assert llm.reset_prefix_cache()
    assert [llm.generate(prompt(40))[0].num_cached_tokens for _ in range(2)] == [0, 32]
    assert_greedy_match(checkpoint(family)[1], list(results))


def test_prefix_caching_can_be_switched_off(start):
    results = start(enable_prefix_caching=False).generate([prompt(40)] * 2)
    assert [result.num_cached_tokens for result in results] == [0, 0]


@pytest.mark.parametrize("length", [32, 37])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_n_completions_differ_and_are_the_same_under_memory_pressure(checkpoint, start, family, length):
    params = SamplingParams(n=4, seed=1, max_tokens=24, logprobs=0, ignore_eos=True, temperature=3)
    tight = start(family, num_kv_blocks=5 if family == "llama" else 10)
    results = tight.generate(prompt(length), params)
    assert tight.get_counters().preemptions > 0
    assert worst_error(checkpoint(family)[1], results) < TOLERANCE
    roomy = tokens_of(start(family), prompt(length), params)
    assert [output.token_ids for output in results[0].outputs] == roomy
    assert len(set(map(tuple, roomy))) == 4


def test_a_seed_gives_the_same_draws_in_any_batch(start):
    llm, seeded = start(), SamplingParams(seed=7, temperature=2, top_p=0.9, ignore_eos=True)
    (alone,) = tokens_of(llm, prompt(20), seeded)
    others = [SamplingParams(top_k=3), SamplingParams(seed=8, presence_penalty=1), SamplingParams(temperature=0)]
    assert tokens_of(llm, [prompt(90), prompt(3), prompt(9), prompt(20)], [*others, seeded])[3] == alone
    assert tokens_of(llm, prompt(20), SamplingParams(seed=8, temperature=2, top_p=0.9, ignore_eos=True)) != [alone]


def test_the_engine_seed_repeats_unseeded_requests(start):
    first, again, other = (tokens_of(start(seed=seed), prompt(5), SamplingParams(temperature=3)) for seed in (1, 1, 2))
    assert first == again != other


def test_repetition_penalty_matches_transformers(checkpoint, start):
    ids = prompt(30)["prompt_token_ids"]
    model = checkpoint("llama")[1]
    expected = model.generate(torch.tensor([ids]), max_new_tokens=30, repetition_penalty=1.7, eos_token_id=None)
    params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, repetition_penalty=1.7)
    llm = start()
    assert tokens_of(llm, prompt(30), params) == [expected[0, 30:].tolist()]
    assert tokens_of(llm, prompt(30), SamplingParams(**GREEDY, max_tokens=30)) != [expected[0, 30:].tolist()]


def test_penalties_hold_through_forks_preemption_and_reused_slots(checkpoint, start):
    fields = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": -0.4}
    params = [SamplingParams(**GREEDY, **fields, max_tokens=30 + 3 * n, n=n) for n in (1, 2, 3, 1, 2)]
    llm = start(num_kv_blocks=9, max_num_seqs=4)
    results = llm.generate([prompt(length) for length in (30, 5, 17, 60, 9)], params)
    assert llm.get_counters().preemptions > 0
    for result in results:
        for output in result.outputs:
            tokens, start_of_output = result.prompt_token_ids + output.token_ids, len(result.prompt_token_ids)
            with torch.no_grad():
                logits = checkpoint("llama")[1](torch.tensor([tokens])).logits[0].double()
            for at in range(start_of_output, len(tokens)):
                row, seen = logits[at - 1], list(set(tokens[:at]))
                row[seen] *= torch.where(row[seen] > 0, 1 / 1.3, 1.3)
                drawn = torch.tensor(tokens[start_of_output:at], dtype=torch.long).bincount(minlength=VOCAB)
                row -= 0.7 * drawn - 0.4 * (drawn > 0)
                assert row[tokens[at]] > row.max() - TOLERANCE


def test_logprobs_are_ordinary_values_that_the_cycle_collector_never_walks(start):
    (result,) = start().generate(prompt(5), SamplingParams(logprobs=2, prompt_logprobs=2, max_tokens=3))
    positions = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    assert not any(gc.is_tracked(each) for entries in positions for each in (entries, *entries.values()))
    assert pickle.loads(pickle.dumps(result)) == copy.deepcopy(result) == result
    assert dataclasses.asdict(result)["outputs"][0]["logprobs"][0].keys() == result.outputs[0].logprobs[0].keys()


def test_steps_with_penalties_overlap_like_any_other(start):
    engine = start()._engine
    engine.add(engine.intake.prepare(prompt(5), SamplingParams(presence_penalty=1, ignore_eos=True)))
    for _ in range(3):
        engine.step()
        assert len(engine._in_flight) == engine.limits.steps_in_flight - 1


@pytest.mark.parametrize(
    ("fields", "tokens", "finish", "stop"),
    [
        ({"logit_bias": {2: 100}}, [2], "stop", None),
        ({"logit_bias": {2: 100}, "ignore_eos": True}, [2] * 5, "length", None),
        ({"logit_bias": {2: 100, 7: 50}, "min_tokens": 3}, [7, 7, 7, 2], "stop", None),
        ({"logit_bias": {7: 100}, "stop_token_ids": [7], "ignore_eos": True}, [7], "stop", 7),
        ({"logit_bias": {7: 100, 8: 50}, "stop_token_ids": [7], "min_tokens": 1}, [8, 7], "stop", 7),
        ({"max_tokens": 0}, [], "length", None),
    ],
    ids=str,
)
def test_stop_conditions(start, fields, tokens, finish, stop):
    llm = start()
    (output,) = llm.generate(prompt(4), SamplingParams(**{"temperature": 0, "max_tokens": 5, **fields}))[0].outputs
    assert (output.token_ids, output.finish_reason, output.stop_reason) == (tokens, finish, stop)
    assert not llm._engine.scheduler.blocks.pool.references


def test_a_prompt_that_fills_the_context_can_be_scored(checkpoint, start):
    results = start(max_model_len=60).generate(prompt(60), SamplingParams(**GREEDY, max_tokens=0, prompt_logprobs=1))
    assert results[0].prompt_logprobs[0] is None
    assert_greedy_match(checkpoint("llama")[1], results)


def test_generation_config_gives_defaults_and_end_tokens(edited, load):
    folder = edited("llama")
    settings = {"temperature": 0.4, "top_k": 1, "max_new_tokens": 7, "eos_token_id": [8, 9]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    llm = load(folder)
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.4, top_k=1, max_tokens=7)
    assert tokens_of(llm, prompt(4)) == tokens_of(llm, prompt(4), SamplingParams(temperature=0, max_tokens=7))
    assert tokens_of(llm, prompt(4), SamplingParams(logit_bias={9: 100})) == [[9]]


def test_a_bad_request_is_refused_alone_with_its_limit(checkpoint, start):
    llm = start(max_model_len=200, num_kv_blocks=8)
    bad = [
        ({"prompt_token_ids": []}, {}, "at least 1 token"),
        (prompt(200), {}, "200 tokens, and max_model_len is 200"),
        ({"prompt_token_ids": [1, VOCAB]}, {}, "from 0 to 258, not 259"),
        ({"prompt_token_ids": [-1]}, {}, "from 0 to 258"),
        ({"prompt_token_ids": [1.0]}, {}, "an integer"),
        ({"prompt_token_ids": 3}, {}, "a list of token ids"),
        ({"tokens": [1]}, {}, "prompt_token_ids"),
        ("text", {}, "needs the tokenizer"),
        (prompt(3), {"stop": "x"}, "needs the tokenizer"),
        (prompt(3), {"stop_token_ids": [VOCAB]}, "stop_token_ids .*258"),
        (prompt(3), {"logit_bias": {VOCAB: 1}}, "logit_bias .*258"),
        (prompt(3), {"n": 9}, r"max_num_seqs \(8\)"),
        (prompt(129), {"max_tokens": 1}, "holds at most 128"),
        (prompt(100), {"max_tokens": 30}, "holds at most 128"),
    ]
    for request, fields, message in bad:
        with pytest.raises(RequestError, match=f"Request 1: .*{message}"):
            llm.generate([prompt(3), request], [SamplingParams(), SamplingParams(**fields)])
    largest = {"prompt_token_ids": np.array(prompt(100)["prompt_token_ids"])}
    (result,) = llm.generate(largest, SamplingParams(**GREEDY, max_tokens=None))
    assert len(result.outputs[0].token_ids) == 29
    assert_greedy_match(checkpoint("llama")[1], [result])


@pytest.mark.parametrize(
    "fields",
    [
        *({name: math.nan} for name in ("temperature", "top_p", "min_p", "presence_penalty", "repetition_penalty")),
        *({"temperature": value} for value in (-1, math.inf, "hot", None, 10**400)),
        *({"top_p": -0.1}, {"top_k": -2}, {"top_k": 1.5}, {"frequency_penalty": 2.1}, {"n": 0}, {"n": True}),
        *({"max_tokens": -1}, {"min_tokens": 17}, {"logprobs": 101}, {"seed": 2**64}, {"ignore_eos": "yes"}),
        *({"stop": [""]}, {"stop": ["x"] * 65}, {"stop": 3}, {"logit_bias": {1: math.nan}}, {"logit_bias": [1]}),
    ],
    ids=lambda fields: str(fields)[:30],
)
def test_a_bad_value_names_its_parameter(fields):
    with pytest.raises(RequestError, match=f"^{next(iter(fields))} must be") as caught:
        SamplingParams(**fields)
    assert caught.value.parameter in fields


def test_a_misspelt_field_is_refused_with_the_right_ones():
    with pytest.raises(RequestError, match=r"no option temprature\. Its options are n, temperature, "):
        SamplingParams(temprature=0)


def test_params_changed_after_their_creation_are_checked_again(start):
    params = SamplingParams()
    params.temperature = math.nan
    with pytest.raises(RequestError, match="temperature"):
        start().generate(prompt(3), params)


def test_the_llm_works_after_ctrl_c_in_mid_step(checkpoint, start, monkeypatch):
    """The step's blocks were already in the prefix cache, with only their first layer written."""
    llm = start(enforce_eager=True)

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(MLP, "__call__", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(prompt(40))
    assert_greedy_match(checkpoint("llama")[1], llm.generate(prompt(40), SamplingParams(**GREEDY)))


def test_vllms_other_spellings_are_understood(start):
    llm, unseeded = start(trust_remote_code=False), SamplingParams(seed=-1, temperature=5, ignore_eos=True)
    first, second = tokens_of(llm, [[5, 6, 7], [5, 6, 7]], unseeded)
    assert first != second


def test_a_closed_llm_says_so(start):
    llm = start()
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        llm.generate(prompt(3))
