"""What is particular to models with experts. test_families.py holds each to transformers, on one rank and on two."""

import copy
import functools
import json
import pickle

import pytest
import quantised_models
import torch
import transformers
from oracle import GREEDY, TOLERANCE, assert_greedy_match, logprobs, prompt, worst_error
from quantised_models import CASES, LAYERS, edit_config, random_layer
from safetensors.torch import load_file, save_file
from tiny_adapters import save_adapter
from tiny_models import MIXTURES, save_checkpoint
from torchrun_job import torchrun

from benchmarks.experts import spread, watching
from engine import SamplingParams
from engine.errors import EngineError, ModelError
from engine.layers import experts

FORMS = ["fp8 block", "fused fp8 block", "ct fp8 channel", "ct w4 asymmetric", "awq", "gptq", "mxfp4"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def generate(llm, **options):
    """A prompt in two chunks, all of it scored, and decodes enough for a replay."""
    return llm.generate(prompt(60), SamplingParams(**GREEDY, max_tokens=7, prompt_logprobs=1), **options)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen3-moe", {"norm_topk_prob": False}),
        ("qwen3-moe", {"num_experts_per_tok": 2}),
        ("mixtral", {"num_experts_per_tok": 5}),
        ("granite-moe", {"embedding_multiplier": 1.0}),
        ("granite-moe", {"attention_multiplier": 0.25}),
        ("granite-moe", {"residual_multiplier": 1.0}),
        ("granite-moe", {"logits_scaling": 1.0}),
        ("gemma4-26b", {"top_k_experts": 1}),
    ],
    ids=str,
)
def test_each_setting_matters_and_is_followed(checkpoint, edited, load, family, change):
    folder = edited(family, **change)
    results = generate(load(folder))
    assert worst_error(checkpoint(family)[1], results) > 100 * TOLERANCE
    assert_greedy_match(transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"), results)


FAULTS = {
    "routing": lambda logits, routing, extras: (torch.zeros_like(logits), routing, extras),
    "normalisation": lambda logits, routing, extras: (logits, routing._replace(normalise=False), extras),
    "multiplier": lambda logits, routing, extras: (logits, routing._replace(multiplier=1), {}),
}


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        *((family, "routing") for family in MIXTURES),
        *((family, "normalisation") for family in MIXTURES if family != "gemma4-26b"),  # Its next norm would undo it.
        ("granite-moe", "multiplier"),
        ("gemma4-26b", "multiplier"),
    ],
)
def test_the_comparison_notices_a_fault_in_the_router(checkpoint, load, monkeypatch, family, fault):
    def faulty(logits, routing, held, route=experts.route, **extras):
        logits, routing, extras = FAULTS[fault](logits, routing, extras)
        return route(logits, routing, held, **extras)

    monkeypatch.setattr(experts, "route", faulty)
    folder, model = checkpoint(family)
    assert worst_error(model, generate(load(folder))) > 100 * TOLERANCE


@pytest.mark.parametrize("family", MIXTURES)
def test_experts_also_load_under_the_names_of_transformers_5(load, warned, tmp_path, family):
    model = save_checkpoint(MIXTURES[family], tmp_path, save_original_format=False)
    assert_greedy_match(model, generate(load(tmp_path)))
    assert warned() == []


def _random_expert(case, weight):
    if case != "mxfp4":
        return random_layer(CASES[case.removeprefix("fused ")][1][LAYERS], *weight.shape, weight.std())
    codes, exponents = torch.randint(16, weight.shape), torch.randint(-6, -3, (len(weight), weight.shape[1] // 32))
    scales = torch.exp2(exponents)
    stored = {"weight": (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.int8), "scale": scales.to(torch.float8_e8m0fnu)}
    return stored, E2M1[codes] * scales.repeat_interleave(32, 1)


@pytest.fixture(scope="module")
def narrow_experts(tmp_path_factory):
    """Case -> (a folder in which only the experts are quantised, the float32 model that it stands for)."""

    @functools.cache
    def make(case):
        folder = tmp_path_factory.mktemp("experts")
        model = save_checkpoint(MIXTURES["qwen3-moe"], folder, save_original_format=False)
        tensors = load_file(folder / "model.safetensors")
        torch.default_generator.manual_seed(0)
        for name, stack in [(name, stack.data) for name, stack in model.named_parameters() if stack.ndim == 3]:
            (block, _, fused), made = name.rpartition("."), []
            parts = [fused] if "fused" in case or fused == "down_proj" else ["gate_proj", "up_proj"]
            for index, weight in enumerate(stack.view(len(stack) * len(parts), -1, stack.shape[2])):
                stored, weight[:] = _random_expert(case, weight)
                made.append((f"{block}.{index // len(parts)}.{parts[index % len(parts)]}", stored))
            del tensors[name]
            if "fused" in case:
                for ending in ("", "_scale_inv"):
                    tensors[name + ending] = torch.stack([stored[f"weight{ending}"] for _, stored in made])
            else:
                tensors |= {f"{layer}.{key}": t.contiguous() for layer, stored in made for key, t in stored.items()}
        save_file(tensors, folder / "model.safetensors")
        mxfp4 = {"quant_method": "fp8", "weight_block_size": [32, 32], "expert_dtype": "fp4"}
        edit_config(folder, quantization_config=mxfp4 if case == "mxfp4" else CASES[case.removeprefix("fused ")][0])
        return folder, model

    return make


@pytest.mark.parametrize("case", FORMS)
def test_quantised_experts_match_the_weights_that_they_stand_for(narrow_experts, load, warned, case):
    folder, model = narrow_experts(case)
    llm = load(folder)
    assert_greedy_match(model, generate(llm))
    assert warned() == []
    held = llm._engine.executor.runner.model.layers[0].mlp.experts.matrices
    bits = (
        8
        * sum(matrix.nbytes for matrix in held)
        / sum(p.numel() for p in model.model.layers[0].mlp.experts.parameters())
    )
    assert bits < (10 if "fp8" in case else 6.5)


@pytest.mark.slow
@pytest.mark.parametrize("case", [*FORMS, *MIXTURES])
def test_in_sixteen_bits_most_tokens_lose_no_more_than_in_transformers(narrow_experts, checkpoint, load, case):
    """Rounding changes a few tokens' experts, in transformers too, and those tokens move far."""
    folder, model = checkpoint(case) if case in MIXTURES else narrow_experts(case)
    (result,) = generate(load(folder, dtype="bfloat16"))
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    reported = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    ours = torch.tensor([entries[token].logprob for token, entries in zip(tokens[1:], reported, strict=True)])
    exact, narrow = (
        logprobs(each, tokens)[range(len(ours)), tokens[1:]] for each in (model, copy.deepcopy(model).bfloat16())
    )
    assert (ours - exact).abs().median() < 2 * (narrow - exact).abs().median()


@pytest.mark.slow
def test_two_ranks_share_quantised_experts_or_a_lone_one(narrow_experts, device, tmp_path):
    config = copy.deepcopy(MIXTURES["mixtral"])
    config.num_local_experts = config.num_experts_per_tok = 1
    jobs = [*map(narrow_experts, FORMS), (tmp_path, save_checkpoint(config, tmp_path))]
    arguments = [json.dumps([str(folder), None]) for folder, _ in jobs]
    job = torchrun(quantised_models.__file__, device, tmp_path / "results", *arguments)
    assert job.returncode == 0, job.stderr
    assert "unused" not in job.stderr
    for (_, model), results in zip(jobs, pickle.loads((tmp_path / "results").read_bytes()), strict=True):
        assert_greedy_match(model, results)


def test_experts_that_each_order_their_inputs_are_refused(narrow_experts, load):
    with pytest.raises(ModelError, match=r"experts\.0\.gate_proj and its layer's other experts differ"):
        load(narrow_experts("ct w4 act-order")[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_experts_per_tok": 6}, "choose 6 of 5 experts"),
        ({"num_experts_per_tok": 0}, "num_experts_per_tok must be"),
        ({"num_local_experts": 4}, "shape"),
        ({"logits_scaling": 0}, "logits_scaling must be"),
    ],
    ids=str,
)
def test_bad_settings_are_refused(edited, load, change, message):
    with pytest.raises(EngineError, match=message):
        load(edited("granite-moe", **change))


def test_experts_with_no_count_are_refused(edited, load):
    with pytest.raises(ModelError, match="num_experts must be"):
        load(edited("gemma4", enable_moe_block=True))


def test_an_adapter_on_attention_works_and_one_on_experts_is_refused(checkpoint, load, tmp_path):
    folder, model = checkpoint("qwen3-moe")
    llm = load(folder, enable_lora=True)
    request, oracle = save_adapter(model, tmp_path / "attention", target_modules=["q_proj", "v_proj", "o_proj"])
    results = generate(llm, lora_request=request)
    assert_greedy_match(oracle, results)
    assert worst_error(model, results) > 100 * TOLERANCE

    request, _ = save_adapter(model, tmp_path / "fused", 1, target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(EngineError, match="an adapter on experts"):
        generate(llm, lora_request=request)
    request, _ = save_adapter(model, tmp_path / "apart", 2, target_modules=["q_proj"])
    file = tmp_path / "apart" / "adapter_model.safetensors"
    save_file({name.replace("self_attn.q", "mlp.experts.0.up"): t for name, t in load_file(file).items()}, file)
    with pytest.raises(EngineError, match=r"changes experts \(.*experts\.0\.up_proj"):
        generate(llm, lora_request=request)


def test_dummy_weights_spread_a_prompt_over_the_experts(load, tmp_path):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 8, "num_attention_heads": 8, "num_key_value_heads": 8}
    transformers.Qwen3MoeConfig(**sizes, vocab_size=256, num_hidden_layers=8, num_experts=32).save_pretrained(tmp_path)
    llm = load(tmp_path, load_format="dummy", max_num_batched_tokens=256, max_model_len=512, enforce_eager=True)
    with watching() as seen:
        llm.generate(prompt(256), SamplingParams(max_tokens=1, prompt_logprobs=0))
    used, loads = zip(*(spread(choices, 32) for choices in seen.values()), strict=True)
    assert used == (32,) * 8
    assert max(loads) < 2  # An expert that every token chose would have 4.
