import copy
from itertools import product

import pytest
import torch
import transformers
from oracle import GREEDY, TOLERANCE, assert_greedy_match, mixed_batch, prompt, rounding_error, worst_error
from tiny_models import FAMILIES, WINDOW, save_checkpoint
from torchrun_job import run_on_two_ranks

from engine import SamplingParams


@pytest.mark.parametrize("family", FAMILIES)
def test_one_rank_matches_transformers(checkpoint, load, warned, family):
    folder, model = checkpoint(family)
    results = load(folder).generate(*mixed_batch())
    assert [len(result.outputs[0].token_ids) for result in results] == [20, 19, 18, 17, 16, 15]
    assert_greedy_match(model, results)
    assert warned() == []


@pytest.fixture(scope="module")
def two_ranks(checkpoint, device, tmp_path_factory):
    return run_on_two_ranks(device, [checkpoint(family)[0] for family in FAMILIES], tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_match_transformers(checkpoint, two_ranks, family):
    folder, model = checkpoint(family)
    greedy, sampled, disagreement = two_ranks[0][folder]
    assert_greedy_match(model, greedy)
    # The ranks have different random generators, and must still feed the same tokens.
    assert worst_error(model, sampled) < TOLERANCE
    assert [o.token_ids for o in two_ranks[1][folder][1][0].outputs] == [o.token_ids for o in sampled[0].outputs]
    assert "every rank must make the same calls" in disagreement


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"sliding_window": WINDOW + 1}),
        ("gemma2", {"query_pre_attn_scalar": 16}),
        ("gemma3", {"rope_parameters": ...}),
        ("gemma3", {"query_pre_attn_scalar": 16}),
        ("gemma4", {"final_logit_softcapping": None}),
        ("gemma4", {"sliding_window": WINDOW + 1}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"sliding_window": 512}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": False}),
    ],
    ids=str,
)
def test_the_comparison_notices_a_dropped_feature(checkpoint, edited, load, family, change):
    results = load(edited(family, **change)).generate(prompt(70), SamplingParams(**GREEDY, prompt_logprobs=1))
    assert worst_error(checkpoint(family)[1], results) > 100 * TOLERANCE


ROPES = {
    "dynamic": {"factor": 4.0},
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64},
    "yarn": {"factor": 8.0, "original_max_position_embeddings": 64},
    "yarn weighted": {"factor": 8.0, "original_max_position_embeddings": 64, "mscale": 2.0, "mscale_all_dim": 0.5},
}


@pytest.mark.parametrize("spelling", ["type", "rope_type", "rope_parameters"])
@pytest.mark.parametrize("name", ROPES)
def test_rope_scaling_matches_in_every_spelling(checkpoint, edited, load, name, spelling):
    kind = name.split()[0]
    modern = {"rope_type": kind, "rope_theta": 500.0, **ROPES[name]}
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        edited("llama", rope_parameters=modern), attn_implementation="eager"
    )
    older = {"rope_parameters": ..., "rope_theta": 500.0, "rope_scaling": {spelling: kind, **ROPES[name]}}
    folder = edited("llama", **({"rope_parameters": modern} if spelling == "rope_parameters" else older))
    results = load(folder).generate(prompt(70), SamplingParams(**GREEDY, max_tokens=2, prompt_logprobs=1))
    assert_greedy_match(oracle, results)
    assert worst_error(checkpoint("llama")[1], results) > 100 * TOLERANCE


@pytest.mark.parametrize("model_type", ["mistral", "ministral"])
def test_mistral_with_layer_types_slides_only_those_layers(edited, load, model_type):
    folder = edited(
        "mistral", model_type=model_type, layer_types=["full_attention", "sliding_attention", "full_attention"]
    )
    oracle = transformers.MinistralForCausalLM.from_pretrained(folder, attn_implementation="eager")
    assert_greedy_match(oracle, load(folder).generate(prompt(70), SamplingParams(**GREEDY)))


def test_gemma2_serves_its_whole_context(checkpoint, load):
    folder, model = checkpoint("gemma2")
    (result,) = load(folder).generate(prompt(500), SamplingParams(**GREEDY, max_tokens=None))
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (12, "length")
    assert_greedy_match(model, [result])


def test_gemma4_layers_that_share_kv_hold_no_cache(checkpoint, load):
    model = load(checkpoint("gemma4")[0])._engine.executor.runner.model
    caches = [layer.attention.cache for layer in model.layers]
    assert model.caches == caches[:4]
    assert caches[4:] == [caches[3], caches[3], caches[2]]


_SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
_SMALL_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "position_embedding_size": 4}
_SMALL_EMBEDDER = {"mm_embed_dim": 8, "output_proj_dims": 8, "mm_posemb_size": 4, "patch_size": 2}


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("family", "whole", "vision"),
    [
        ("gemma3", transformers.Gemma3Config, _SIGLIP),
        ("gemma4", transformers.Gemma4Config, _SMALL_TOWER),
        ("gemma4-12b", transformers.Gemma4UnifiedConfig, _SMALL_EMBEDDER),
    ],
    ids=["gemma3", "gemma4", "gemma4-12b"],
)
def test_the_text_model_loads_from_a_multimodal_checkpoint(load, warned, tmp_path, family, whole, vision, tied):
    config = whole(text_config=copy.deepcopy(FAMILIES[family]), vision_config=vision, tie_word_embeddings=tied)
    model = save_checkpoint(config, tmp_path)
    assert_greedy_match(model, load(tmp_path).generate(prompt(30), SamplingParams(**GREEDY, max_tokens=3)))
    assert warned() == []


def test_gemma3_matches_as_transformers_4_spells_it(checkpoint, edited, load):
    older = {"rope_theta": 1e4, "rope_local_base_freq": 100.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    folder = edited("gemma3", rope_parameters=..., layer_types=..., sliding_window_pattern=2, **older)
    assert_greedy_match(checkpoint("gemma3")[1], load(folder).generate(prompt(70), SamplingParams(**GREEDY)))


@pytest.mark.parametrize(
    ("family", "dtype"),
    [*product(["llama", "gemma4", "opt", "qwen3.5"], [torch.float16, torch.bfloat16]), ("gemma2", torch.bfloat16)],
    ids=str,
)
def test_sixteen_bits_lose_no_more_than_in_transformers(checkpoint, load, family, dtype):
    folder, model = checkpoint(family)
    results = load(folder, dtype=dtype).generate(*mixed_batch())
    assert TOLERANCE < worst_error(model, results) < 2 * rounding_error(model, results, dtype)


def test_a_model_of_one_layer_runs(load, tmp_path):
    config = copy.deepcopy(FAMILIES["llama"])
    config.num_hidden_layers = 1
    model = save_checkpoint(config, tmp_path)
    assert_greedy_match(model, load(tmp_path).generate(*mixed_batch()))
