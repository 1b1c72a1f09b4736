"""DeepSeek-V4.1 against its oracle. runner/test_trim.py has its decoder replay."""

import json
import shutil

import pytest
import torch
from deepseek_oracle import TINY, UNROUNDED, DeepseekOracle, save_deepseek
from oracle import GREEDY, TOLERANCE, assert_greedy_match, logprobs, mixed_batch, prompt, worst_error
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from engine import SamplingParams
from engine.errors import EngineError
from engine.native import sparse

SCORED = SamplingParams(**GREEDY, max_tokens=8, prompt_logprobs=0)


def median_error(model, results):
    errors = []
    for result in results:
        tokens = result.prompt_token_ids + result.outputs[0].token_ids
        reported = zip(tokens[1:], result.prompt_logprobs[1:] + result.outputs[0].logprobs, strict=True)
        ours = torch.tensor([entries[token].logprob for token, entries in reported])
        errors.append(ours - logprobs(model, tokens)[range(len(ours)), tokens[1:]])
    return torch.cat(errors).abs().median()


def with_settings(**changes):
    return {"hf_overrides": {"text_config": {"kv_rounding": False, **changes}}}


@pytest.fixture
def folder(deepseek, tmp_path):
    return shutil.copytree(deepseek[0], tmp_path / "copy")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_chunked_prompts_and_decodes_match_the_oracle(deepseek, load, warned, monkeypatch, ranks):
    """On two ranks, neither the experts nor the output groups divide."""
    monkeypatch.setenv("ENGINE_SHARE_GPU", "1")
    llm = load(deepseek[0], tensor_parallel_size=ranks, max_num_batched_tokens=47, **UNROUNDED)
    assert_greedy_match(deepseek[1], llm.generate(*mixed_batch()))
    assert warned() == []


def test_kv_is_rounded_by_default_and_then_matches_in_the_median(deepseek, load):
    folder, unrounded = deepseek
    results = load(folder).generate([prompt(40, seed) for seed in range(3)], SCORED)
    assert median_error(DeepseekOracle(folder, rounding=True), results) < TOLERANCE
    assert median_error(unrounded, results) > 100 * TOLERANCE


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("deepseek")
def test_the_released_number_formats_are_read_and_stay_narrow(load, warned, tmp_path, monkeypatch, ranks):
    monkeypatch.setenv("ENGINE_SHARE_GPU", "1")
    save_deepseek(TINY, tmp_path, narrow=True)
    llm = load(tmp_path, tensor_parallel_size=ranks, **UNROUNDED)
    assert_greedy_match(DeepseekOracle(tmp_path), llm.generate(prompt(60), SCORED))
    assert warned() == []
    if ranks == 1:
        held = llm._engine.executor.runner.model.layers[0].mlp.experts.matrices
        weights = 3 * TINY["n_routed_experts"] * TINY["hidden_size"] * TINY["moe_intermediate_size"]
        assert sum(matrix.nbytes for matrix in held) < weights


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"index_topk": 5},
        {"candidate_topk_blocks": 2},
        {"candidate_source_layer_id": -1},
        {"sliding_window": 7},
        {"hc_sinkhorn_iters": 1},
        {"swiglu_limit": 0.0},
        {"routed_scaling_factor": 1.0},
        {"norm_topk_prob": False},
        {"engram_pad_token_id": 9},
        {"compress_rope_theta": 1000.0},
        {"rope_theta": 1000.0},
    ],
    ids=str,
)
def test_each_setting_matters_and_is_followed(deepseek, folder, load, change):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= change
    (folder / "config.json").write_text(json.dumps(config))
    results = load(folder, **UNROUNDED).generate(prompt(60), SCORED)
    assert worst_error(deepseek[1], results) > 100 * TOLERANCE
    assert_greedy_match(DeepseekOracle(folder), results)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.usefixtures("deepseek")
def test_sixteen_bits_stay_near_in_the_median(load, tmp_path, dtype, narrow):
    """Rounding changes some tokens' experts and entries, and those move far."""
    llm = load(save_deepseek(TINY, tmp_path, narrow=narrow), dtype=dtype, **UNROUNDED)
    results = llm.generate([prompt(20, seed) for seed in range(6)], SCORED)
    assert median_error(DeepseekOracle(tmp_path), results) < 16 * torch.finfo(getattr(torch, dtype)).eps


def test_forks_and_prefix_hits_change_nothing(deepseek, load):
    llm, start = load(deepseek[0], num_kv_blocks=512, **UNROUNDED), prompt(77)["prompt_token_ids"]
    forked = SamplingParams(n=2, seed=0, max_tokens=5, ignore_eos=True, logprobs=2)
    results = llm.generate([start], forked)
    first, second = (output.token_ids for output in results[0].outputs)
    assert first != second
    results += llm.generate([start[:40] + start[:33], start + second + start[:30]], forked)
    assert [result.num_cached_tokens for result in results] == [0, 32, 80]
    assert worst_error(deepseek[1], results) < TOLERANCE


@pytest.mark.slow
def test_preemption_changes_nothing(deepseek, load):
    llm = load(deepseek[0], num_kv_blocks=64, **UNROUNDED)
    results = llm.generate([prompt(30, seed) for seed in range(4)], SamplingParams(**GREEDY, max_tokens=60))
    assert llm._engine.scheduler.counters.preemptions > 0
    assert_greedy_match(deepseek[1], results)


class Largest(TorchDispatchMode):
    """The most elements in a tensor that an operator made."""

    elements = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and not any(each.alias_info for each in operator._schema.returns):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.slow
def test_a_long_prompt_is_scored_in_pieces_and_needs_no_larger_tensor(deepseek, load, monkeypatch, device):
    folder, model = deepseek
    monkeypatch.setitem(sparse._ROOM, device, 2**15)
    llm, largest = load(folder, max_num_batched_tokens=128, num_kv_blocks=512, enforce_eager=True, **UNROUNDED), []
    for length in (300, 1000):
        with Largest() as mode:
            results = llm.generate([prompt(length), prompt(50)], SCORED)
        largest.append(mode.elements)
        assert median_error(model, results) < TOLERANCE
    assert 0 < largest[1] == largest[0] < 128 * 1000


def test_the_vision_tower_and_draft_layers_are_skipped_and_nothing_else(folder, load, warned):
    names = (
        "vision.blocks.0.attn.wqkv.weight",
        "aligner.w1.weight",
        "image_newline",
        "mtp.0.norm.weight",
        "stray.weight",
    )
    tensors = load_file(folder / "model.safetensors") | {name: torch.ones(2) for name in names}
    save_file(tensors, folder / "model.safetensors")
    load(folder, enforce_eager=True)
    (warning,) = warned()
    assert [name for name in names if name.split(".")[0] in warning] == ["stray.weight"]


def test_chat_needs_a_template_from_the_user(deepseek, load):
    llm = load(deepseek[0], skip_tokenizer_init=False, enforce_eager=True)
    messages, params = [{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1)
    with pytest.raises(EngineError, match=r"no chat template.*chat_template"):
        llm.chat(messages, params)
    (result,) = llm.chat(messages, params, chat_template="<s>{{ messages[0].content }}")
    assert len(result.prompt_token_ids) == 3


def test_engram_needs_the_model_s_own_tokenizer(folder, load, tiny_model):
    shutil.copy(tiny_model / "tokenizer.json", folder)
    with pytest.raises(EngineError, match=r"does not fit config\.json's engram_compressed_vocab_size"):
        load(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(EngineError, match=r"Put the model's own tokenizer\.json"):
        load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"compress_ratios": [0, 2, 2]}, "compress_ratios must be"),
        ({"compress_ratios": [0, 2, 1, 2, 1, 1, 1, 1]}, r"compress_ratios\[2\] must be"),
        ({"kv_source_layer_ids": [1, 2, 4]}, "index_source_layer_ids must be"),
        ({"candidate_source_layer_id": 5}, "candidate_source_layer_id must be"),
        ({"engram_num_embeddings": [10, 10]}, "its hashes need"),
        ({"scoring_func": "softmax"}, "scoring_func must be"),
        ({"o_groups": 4}, "num_attention_heads must be"),
        ({"kv_rounding": "no"}, "kv_rounding must be"),
    ],
    ids=str,
)
def test_bad_settings_are_refused(deepseek, load, change, message):
    with pytest.raises(EngineError, match=message):
        load(deepseek[0], **with_settings(**change))
