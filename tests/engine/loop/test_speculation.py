"""Whatever a request asks for, drafts change none of its tokens."""

import asyncio
import copy
import functools
from dataclasses import replace

import pytest
import torch
from oracle import GREEDY, OPTIONS, TOLERANCE, assert_greedy_match, mixed_batch, prompt
from tiny_models import FAMILIES, VOCAB, save_checkpoint

from engine import AsyncLLM, RequestOutputKind, SamplingParams, StructuredOutputsParams
from engine.errors import ConfigError, ModelError
from engine.runner.graphs import Graphs
from engine.scheduling.plan import Costs

NGRAM = {"method": "ngram", "num_speculative_tokens": 4}
SAMPLED = {"temperature": 0.7, "logprobs": 2, "max_tokens": 30, "ignore_eos": True}


@pytest.fixture(scope="module")
def near(tmp_path_factory):
    """A model's folder -> options for a draft model that agrees with it most of the time."""
    from transformers import AutoModelForCausalLM

    @functools.cache
    def make(folder):
        model, generator = AutoModelForCausalLM.from_pretrained(folder), torch.Generator().manual_seed(0)
        for tensor in model.parameters():
            tensor.data *= 1 + 0.04 * torch.randn(tensor.shape, generator=generator)
        model.save_pretrained(target := tmp_path_factory.mktemp("draft"))
        return {"model": target, "num_speculative_tokens": 4}

    return make


def make_drafts_free(llm):
    """As they never are with so small a model."""
    speculation = llm._engine.scheduler.speculation
    speculation._costs, speculation.source.costs = Costs(step=1, row=1e-6), Costs()


@pytest.fixture
def eager(load):
    """Loads an engine that takes drafts to cost nothing."""

    def make(folder, config, in_flight=2, **options):
        llm = load(folder, speculative_config=config, **options)
        llm._engine.limits = llm._engine.limits._replace(steps_in_flight=in_flight)
        make_drafts_free(llm)
        return llm

    return make


def assert_same(llm, results, expected):
    """Bit for bit, where the engine promises that."""
    counters = llm.get_counters()
    assert 0 < counters.accepted_tokens < counters.drafted_tokens
    tolerance = 0 if llm.limits.batch_invariant else TOLERANCE
    for result, other in zip(results, expected, strict=True):
        for ours, theirs in zip(result.outputs, other.outputs, strict=True):
            assert (ours.token_ids, ours.text, ours.finish_reason) == (
                theirs.token_ids,
                theirs.text,
                theirs.finish_reason,
            )
            scores = [
                [entry.logprob for top in each.logprobs or () for entry in top.values()] for each in (ours, theirs)
            ]
            assert scores[0] == pytest.approx(scores[1], abs=tolerance, rel=0)


@pytest.mark.parametrize(
    ("family", "blocks", "in_flight"),
    [
        ("llama", 9, 1),
        ("gemma2", 15, 2),
        *(pytest.param(name, 256, 2, marks=pytest.mark.slow) for name in ("gpt2", "gemma4", "qwen3-moe", "mixtral")),
    ],
)
def test_drafts_match_transformers_with_windows_and_preemption(checkpoint, eager, near, family, blocks, in_flight):
    folder, model = checkpoint(family)
    llm = eager(folder, near(folder), in_flight, num_kv_blocks=blocks)
    for _ in range(2):
        assert_greedy_match(model, llm.generate(*mixed_batch()))
    counters = llm.get_counters()
    assert 0 < counters.accepted_tokens < counters.drafted_tokens
    assert (counters.preemptions > 0) == (blocks < 256)
    assert llm._engine.scheduler.blocks.pool.num_free == blocks


@pytest.mark.parametrize(("source", "dtype"), [("repeats", "float32"), ("model", "bfloat16")])
def test_every_way_of_drawing_gives_the_same_bits_as_without_drafts(tiny_model, load, eager, near, source, dtype):
    letters = StructuredOutputsParams(regex=r"([a-c]{2}\d,){4,9}")
    settings = [
        {"temperature": 0},
        {},  # It draws from the engine's seed.
        {"seed": 1, "n": 3, "top_p": 0.5, "top_k": 20, "min_p": 0.01},
        {"seed": 2, "repetition_penalty": 0.5, "frequency_penalty": 0.3, "presence_penalty": -1},
        {"temperature": 0, "frequency_penalty": 2, "logit_bias": {70: 20, 71: 19}},
        {"seed": 3, "logit_bias": {70: 20, 2: 20}, "min_tokens": 11, "ignore_eos": False},
        {"seed": 4, "logit_bias": dict.fromkeys((67, 68), 20), "stop": ["abba", "baaab"]},
        {"seed": 5, "allowed_token_ids": [67, 68, 69], "bad_words": ["aa", "bcb"]},
        {"seed": 6, "n": 2, "structured_outputs": letters, "top_k": 3},
        {"temperature": 0, "structured_outputs": letters, "frequency_penalty": 0.5},
    ]
    request = ["abcab" * 4] * len(settings), [SamplingParams(**SAMPLED | each) for each in settings]
    options = {"seed": 0, "skip_tokenizer_init": False, "max_model_len": 128, "max_num_seqs": 6}
    options |= {"dtype": dtype, "batch_invariant": True}
    expected = load(tiny_model, **options).generate(*request)
    llm = eager(tiny_model, NGRAM if source == "repeats" else near(tiny_model), **options)
    assert_same(llm, llm.generate(*request), expected)
    for text, params, result in list(zip(*request, expected, strict=True))[2:]:
        before = llm.get_counters().drafted_tokens
        assert_same(llm, llm.generate(text, params), [result])
        assert source == "repeats" or llm.get_counters().drafted_tokens > before


@pytest.mark.parametrize("source", ["repeats", "model"])
def test_streams_of_async_llm_get_the_same_bits_while_another_is_aborted(tiny_model, load, near, device, source):
    options = {"skip_tokenizer_init": False, "max_model_len": 128, "batch_invariant": True}
    bias = dict.fromkeys((67, 68), 20) if source == "repeats" else None
    sampled = SAMPLED | {"logit_bias": bias, "output_kind": RequestOutputKind.DELTA}
    text, params = "abcab" * 4, [SamplingParams(**sampled, seed=1), SamplingParams(**sampled, seed=2, stop="abba")]
    config = NGRAM if source == "repeats" else near(tiny_model)

    async def stream(llm, each):
        deltas = [result.outputs[0] async for result in llm.generate(text, each)]
        tokens, logprobs = ([x for delta in deltas for x in getattr(delta, name)] for name in ("token_ids", "logprobs"))
        return "".join(delta.text for delta in deltas), tokens, logprobs, deltas[-1].finish_reason

    async def aborted(llm):
        async for _ in llm.generate(text, SamplingParams(**sampled | {"max_tokens": 100}), "doomed"):
            await llm.abort("doomed")

    async def run():
        given = OPTIONS | options | {"device": device, "num_kv_blocks": 64, "speculative_config": config}
        async with AsyncLLM(tiny_model, **given) as llm:
            make_drafts_free(llm)
            _, *streams = await asyncio.gather(aborted(llm), *(stream(llm, each) for each in params))
            return streams, llm.get_counters()

    streams, counters = asyncio.run(run())
    plain = [replace(each, output_kind=RequestOutputKind.FINAL_ONLY) for each in params]
    expected = [result.outputs[0] for result in load(tiny_model, **options).generate([text] * 2, plain)]
    assert streams == [(each.text, each.token_ids, each.logprobs, each.finish_reason) for each in expected]
    assert 0 < counters.accepted_tokens < counters.drafted_tokens


@pytest.mark.parametrize("options", [{"kv_cache_dtype": "fp8"}, {"model_impl": "transformers"}], ids=str)
def test_drafts_work_from_the_prefix_cache_in_fp8_and_through_transformers(checkpoint, load, eager, near, options):
    folder, request = checkpoint("mistral")[0], (prompt(40), SamplingParams(**SAMPLED, seed=0))
    options = options | {"batch_invariant": "model_impl" not in options}
    llm, expected = eager(folder, near(folder), **options), load(folder, **options).generate(*request)
    for cached in (0, 32):
        assert_same(llm, results := llm.generate(*request), expected)
        assert results[0].num_cached_tokens == cached


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_drafts_work_with_adapters_on_any_number_of_ranks(checkpoint, load, eager, near, ranks, tmp_path, monkeypatch):
    from tiny_adapters import save_adapter

    monkeypatch.setenv("ENGINE_SHARE_GPU", "1")
    folder, model = checkpoint("llama")
    adapters = [save_adapter(model, tmp_path)[0], None]
    options = {"enable_lora": True, "tensor_parallel_size": ranks, "batch_invariant": True}
    request = [prompt(20)] * 2, SamplingParams(**SAMPLED, seed=0)
    expected = load(folder, **options).generate(*request, lora_request=adapters)
    llm = eager(folder, near(folder), **options)
    assert_same(llm, llm.generate(*request, lora_request=adapters), expected)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["repeats", "model"])
def test_a_real_model_in_int8_gives_the_same_bits_as_without_drafts(smollm2, load, eager, source):
    options = {"skip_tokenizer_init": False, "quantization": "int8", "dtype": "auto", "batch_invariant": True}
    # A step tries drafts only if both texts are in a repeat, whichever tokens this device draws.
    lines = "".join(f"Line {number} is red, yellow and blue.\n" for number in range(1, 6))
    texts = [f"{lines}Line", "def add(a, b):\n    return a + b\n\ndef"]
    request = texts, [SamplingParams(**SAMPLED | {"temperature": heat}, seed=0) for heat in (0.7, 0)]
    config = NGRAM if source == "repeats" else {"model": smollm2, "quantization": "int4", "num_speculative_tokens": 4}
    llm = eager(smollm2, config, **options)
    assert_same(llm, llm.generate(*request), load(smollm2, **options).generate(*request))


@pytest.mark.slow
def test_drafts_work_with_deepseeks_caches(deepseek, load, eager):
    params = SamplingParams(**SAMPLED | {"max_tokens": 60}, seed=0, logit_bias={5: 20, 6: 18})
    llm = eager(deepseek[0], NGRAM)
    assert_same(llm, llm.generate(prompt(40), params), load(deepseek[0]).generate(prompt(40), params))


def test_a_model_that_drafts_for_itself_is_always_right_and_is_soon_left_alone(checkpoint, load):
    folder, _ = checkpoint("llama")
    llm = load(folder, speculative_config={"model": folder, "num_speculative_tokens": 3})
    llm.generate(prompt(20), SamplingParams(temperature=2, max_tokens=200, ignore_eos=True))
    assert 0 < llm.get_counters().accepted_tokens == llm.get_counters().drafted_tokens < 20


def test_drafts_end_where_the_draft_models_context_does(checkpoint, eager, edited):
    folder, model = checkpoint("llama")
    llm = eager(folder, {"model": edited("llama", max_position_embeddings=32), "num_speculative_tokens": 4})
    assert_greedy_match(model, llm.generate(prompt(20), SamplingParams(**GREEDY, max_tokens=40)))
    assert 0 < llm.get_counters().accepted_tokens < 12


@pytest.mark.gpu
def test_a_step_with_drafts_is_one_graph(checkpoint, eager, monkeypatch):
    llm, keys, find = eager(checkpoint("llama")[0], NGRAM, device="cuda", max_num_seqs=1), [], Graphs.find
    monkeypatch.setattr(Graphs, "find", lambda *given, **named: keys.append(find(*given, **named)) or keys[-1])
    llm.generate(prompt(1), SamplingParams(**GREEDY, max_tokens=30, logit_bias={5: 100}))
    assert llm.get_counters().accepted_tokens > 15
    assert all(key and key.whole for key in keys)


def test_what_cannot_take_drafts_or_give_them_is_refused_by_name(checkpoint, load, tmp_path):
    recurrent, plain = checkpoint("qwen3-next")[0], checkpoint("llama")[0]
    for folder, config in ((recurrent, NGRAM), (plain, {"model": recurrent, "num_speculative_tokens": 1})):
        with pytest.raises(ConfigError, match="speculative_config does not work with qwen3_next models"):
            load(folder, speculative_config=config)
    other = copy.deepcopy(FAMILIES["llama"])
    other.vocab_size = VOCAB + 1
    save_checkpoint(other, tmp_path)
    with pytest.raises(ModelError, match=r"the draft model .*: Its vocabulary is not that of"):
        load(plain, speculative_config={"model": tmp_path, "num_speculative_tokens": 1})


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("ngram", "must be a dictionary"),
        ({}, "method must be one of ngram, draft_model, not None"),
        (NGRAM | {"method": "eagle"}, "not 'eagle'"),
        ({"method": "ngram"}, "num_speculative_tokens must be an integer from 1 to 64, not None"),
        (NGRAM | {"model": "other"}, "model must be left out"),
        (NGRAM | {"quantization": "int8"}, "ngram, speculative_config has no option quantization"),
        (NGRAM | {"prompt_lookup_min": 3, "prompt_lookup_max": 2}, "prompt_lookup_max must be an integer from 3"),
        ({"method": "draft_model", "num_speculative_tokens": 1}, "model must be a hub id or a folder"),
        ({"model": [1], "num_speculative_tokens": 1}, "model must be a hub id or a folder"),
    ],
)
def test_a_faulty_config_is_refused(load, config, words):
    with pytest.raises(ConfigError, match=words):
        load("unread", speculative_config=config)
