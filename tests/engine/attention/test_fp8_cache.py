import copy
import math
from pathlib import Path

import pytest
import torch
from any_model import save_any, tiny_config
from oracle import OPTIONS, mixed_batch, prompt, worst_error
from safetensors.torch import load_file, save_file

from engine import LLM, SamplingParams
from engine.errors import ConfigError, ModelError

FP8 = {"kv_cache_dtype": "fp8"}
SCHEME = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "float", "num_bits": 8}}


def runner(llm):
    return llm._engine.executor.runner


def mean_error(model, results):
    return sum(worst_error(model, [result]) for result in results) / len(results)


@pytest.mark.parametrize(
    ("family", "route"),
    [*((each, "auto") for each in ("llama", "gemma2", "gemma4", "qwen3.5")), ("llama", "transformers")],
)
def test_it_holds_twice_the_tokens_and_stays_near_the_exact_results(checkpoint, load, family, route):
    folder, model = checkpoint(family)
    wide, narrow = (load(folder, dtype="bfloat16", model_impl=route, **options) for options in ({}, FP8))
    assert runner(wide).cache.block_bytes == 2 * runner(narrow).cache.block_bytes
    errors = [mean_error(model, llm.generate(*mixed_batch())) for llm in (wide, narrow)]
    assert errors[1] < 10 * errors[0]


def test_outliers_in_keys_cost_no_accuracy(checkpoint, load, tmp_path):
    folder, model = checkpoint("llama")
    spiked = copy.deepcopy(model)
    for layer in spiked.model.layers:
        block = layer.self_attn
        # Both channels of a rotated pair in each head, with the opposite change to the queries.
        for projection, factor in ((block.k_proj, 2048), (block.q_proj, 1 / 2048)):
            for tensor in projection.parameters():
                tensor.data[:: block.head_dim // 2] *= factor
    spiked.save_pretrained(tmp_path)
    plain, outliers = (mean_error(model, load(each, **FP8).generate(*mixed_batch())) for each in (folder, tmp_path))
    assert 0 < outliers < 1.5 * plain


@pytest.mark.slow
def test_two_ranks_choose_the_scales_that_one_does(checkpoint):
    def first_logprobs(ranks):
        with LLM(checkpoint("llama")[0], **OPTIONS, **FP8, device="cpu", tensor_parallel_size=ranks) as llm:
            (result,) = llm.generate(prompt(40), SamplingParams(max_tokens=1, prompt_logprobs=0))
        return [entry.logprob for entries in result.prompt_logprobs[1:] for entry in entries.values()]

    assert first_logprobs(2) == pytest.approx(first_logprobs(1), abs=0.02)


def with_scales(edited, scales):
    folder = edited("llama", quantization_config=SCHEME)
    file = folder / "model.safetensors"
    save_file(load_file(file) | {f"model.layers.0.self_attn.{name}": each for name, each in scales.items()}, file)
    return folder


@pytest.mark.parametrize("names", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale")])
@pytest.mark.parametrize("route", ["auto", "transformers"])
def test_a_checkpoints_own_scales_are_used(checkpoint, edited, load, names, route):
    per_head = 0.1 + torch.rand(checkpoint("llama")[1].config.num_key_value_heads, 1, 1)
    folder = with_scales(edited, dict(zip(names, (torch.tensor(0.3), per_head), strict=True)))
    llm = load(folder, model_impl=route, **FP8)
    keys, values, offsets = runner(llm).model.caches[0].coding.cpu()
    assert (keys == 0.3).all()
    assert (values == per_head[:, 0]).all()
    assert not offsets.any()


def test_the_scales_of_latents_are_not_taken_for_those_of_the_keys_that_they_expand_to(load, tmp_path):
    save_any(tiny_config("deepseek_v3", num_hidden_layers=1), tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"model.layers.0.self_attn.kv_scale": torch.tensor(0.3)}, file)
    assert not (runner(load(tmp_path, **FP8)).model.caches[0].coding == 0.3).any()


@pytest.mark.parametrize(
    ("scales", "options", "message"),
    [
        ({"kv_scale": torch.ones(1)}, {}, 'Give kv_cache_dtype="fp8"'),
        ({"k_scale": torch.ones(1)}, FP8, "only one of k_scale and v_scale"),
        ({"kv_scale": torch.zeros(1)}, FP8, "kv_scale must hold one scale"),
        ({"kv_scale": torch.ones(7)}, FP8, "kv_scale must hold one scale"),
    ],
)
def test_scales_that_cannot_be_used_are_refused(edited, load, scales, options, message):
    with pytest.raises(ModelError, match=message):
        load(with_scales(edited, scales), **options)


@pytest.mark.parametrize("options", [{"kv_cache_dtype": "fp8_e5m2"}, {**FP8, "attention_backend": "xformers"}])
def test_other_types_and_backends_are_refused(checkpoint, options):
    with pytest.raises(ConfigError, match="kv_cache_dtype"):
        LLM(checkpoint("llama")[0], **options)


def test_a_model_with_another_kind_of_cache_is_refused(deepseek, load):
    with pytest.raises(ConfigError, match="this model caches others"):
        load(deepseek[0], **FP8)


@pytest.mark.slow
def test_smollm2s_perplexity_moves_by_under_two_percent(smollm2):
    text = (Path(__file__).parents[3] / "LICENSE").read_text()[:6000]

    def perplexity(**options):
        with LLM(smollm2, num_kv_blocks=256, max_model_len=4096, **options) as llm:
            (result,) = llm.generate(text, SamplingParams(max_tokens=1, prompt_logprobs=0))
        scores = [
            each[token].logprob
            for token, each in zip(result.prompt_token_ids, result.prompt_logprobs, strict=True)
            if each
        ]
        return math.exp(-sum(scores) / len(scores))

    assert perplexity(**FP8) == pytest.approx(perplexity(), rel=0.02)
