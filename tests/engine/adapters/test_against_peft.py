import asyncio
import shutil

import pytest
import torch
from oracle import GREEDY, OPTIONS, assert_greedy_match, mixed_batch, prompt, rounding_error, worst_error
from quantised_models import CONFIGS, save_quantised
from safetensors.torch import load_file, save_file
from tiny_adapters import save_adapter
from tiny_models import FAMILIES

from engine import AsyncLLM, GenerationError, LoRARequest, SamplingParams
from engine.errors import RequestError

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 20}
QUICK = ("llama", "gpt2", "gemma2", "gemma4")
EVERY_FAMILY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
SHORT = SamplingParams(**GREEDY, max_tokens=8)


def check_mixed_batch(llm, pairs):
    """Each adapter gets a prompt that is scored and one that is trimmed."""
    requests, oracles = zip(*pairs * 2, strict=True)
    results = llm.generate(*mixed_batch(), lora_request=requests)
    for oracle, result in zip(oracles, results, strict=True):
        assert_greedy_match(oracle, [result])
    assert min(worst_error(oracles[-1], [result]) for result in results[:2]) > 0.05


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_a_batch_of_two_adapters_and_none_matches_peft(adapters, load, family):
    folder, pairs = adapters(family)
    check_mixed_batch(load(folder, **LORA), pairs)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "opt-350m", "gemma2", "gemma4", "gemma4-31b"])
def test_two_ranks_match_peft(adapters, load, family, monkeypatch):
    monkeypatch.setenv("ENGINE_SHARE_GPU", "1")
    folder, pairs = adapters(family)
    check_mixed_batch(load(folder, **LORA, tensor_parallel_size=2), pairs)


@pytest.mark.parametrize(
    ("case", "ranks"),
    [
        ("ct mixed", 1),
        *(pytest.param(case, 2, marks=pytest.mark.slow) for case in ("awq", "gptq act-order", "fp8 block")),
    ],
)
def test_adapters_on_a_quantised_base_match_peft(load, tmp_path, monkeypatch, case, ranks):
    monkeypatch.setenv("ENGINE_SHARE_GPU", "1")
    model = save_quantised(CONFIGS["even"], case, tmp_path)
    pairs = [save_adapter(model, tmp_path / str(seed), seed, target_modules="all-linear") for seed in range(2)]
    check_mixed_batch(load(tmp_path, **LORA, tensor_parallel_size=ranks), [*pairs, (None, model)])


def test_a_quantised_head_takes_an_adapter_that_holds_no_copy_of_it(load, tmp_path):
    model = save_quantised(CONFIGS["even"], "gptq v2 and head", tmp_path)
    request, oracle = save_adapter(model, tmp_path / "adapter", target_modules=["lm_head"])
    llm = load(tmp_path, **LORA)
    with pytest.raises(RequestError, match=r"stores quantised.*save_embedding_layers=False"):
        llm.generate(prompt(5), SHORT, lora_request=request)
    oracle.save_pretrained(request.lora_path, save_embedding_layers=False)
    assert_greedy_match(oracle, llm.generate(prompt(5), SHORT, lora_request=request))


def test_one_slot_serves_all_in_turn_through_forks_and_preemption(adapters, load):
    folder, pairs = adapters("llama")
    llm = load(folder, **LORA | {"max_loras": 1}, num_kv_blocks=7)
    requests, oracles = zip(*pairs * 2, strict=True)
    params = SamplingParams(n=2, seed=0, max_tokens=14, ignore_eos=True, logprobs=2)
    results = llm.generate([prompt(20, seed) for seed in range(6)], params, lora_request=requests)
    assert max(worst_error(oracle, [result]) for oracle, result in zip(oracles, results, strict=True)) < 1e-4
    assert llm.get_counters().preemptions


def test_a_recorded_step_follows_its_row_from_adapter_to_adapter(adapters, load):
    folder, pairs = adapters("llama")
    llm = load(folder, **LORA)
    for request, oracle in [pairs[-1], *pairs]:
        assert_greedy_match(oracle, llm.generate(prompt(5), SHORT, lora_request=request))


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_sixteen_bits_stray_no_further_than_in_peft(adapters, load, dtype):
    folder, ((request, oracle), *_) = adapters("llama")
    results = load(folder, **LORA, dtype=dtype).generate([prompt(3), prompt(60)], SHORT, lora_request=request)
    assert worst_error(oracle, results) < 2 * rounding_error(oracle, results, dtype)


def test_the_prefix_cache_follows_an_adapters_content_and_not_its_name(adapters, load, tmp_path):
    folder, ((first, first_oracle), (second, second_oracle), (_, base)) = adapters("llama")
    llm = load(folder, **LORA)

    def cached(request, oracle):
        results = llm.generate(prompt(40), SamplingParams(**GREEDY, max_tokens=2), lora_request=request)
        assert_greedy_match(oracle, results)
        return results[0].num_cached_tokens

    changing = LoRARequest("other", 7, shutil.copytree(first.lora_path, tmp_path / "adapter"))
    assert [cached(None, base), cached(first, first_oracle), cached(changing, first_oracle)] == [0, 0, 32]
    shutil.copytree(second.lora_path, changing.lora_path, dirs_exist_ok=True)
    assert [cached(changing, second_oracle), cached(first, first_oracle), cached(None, base)] == [0, 32, 32]


def test_a_cache_salt_also_parts_requests_for_one_adapter(adapters, load):
    folder, ((request, _), *_) = adapters("llama")
    llm = load(folder, **LORA)
    results = [llm.generate(prompt(40) | {"cache_salt": salt}, SHORT, lora_request=request)[0] for salt in "aba"]
    assert [result.num_cached_tokens for result in results] == [0, 0, 32]


def test_requests_outlive_their_adapters_files(adapters, load, tmp_path):
    folder, ((request, oracle), *_) = adapters("llama")
    copy = LoRARequest("copy", 1, shutil.copytree(request.lora_path, tmp_path / "adapter"))
    results = load(folder, **LORA).stream(prompt(5), SHORT, lora_request=copy)
    shutil.rmtree(copy.lora_path)
    assert_greedy_match(oracle, list(results))


def test_an_adapter_that_overflows_fails_only_its_own_requests(adapters, load, tmp_path):
    folder, ((sound, oracle), _, (_, base)) = adapters("llama")
    weights = shutil.copytree(sound.lora_path, tmp_path / "wild") / "adapter_model.safetensors"
    save_file({name: part * 1e30 if "lora_" in name else part for name, part in load_file(weights).items()}, weights)
    llm = load(folder, **LORA)
    with pytest.raises(GenerationError, match=r"Request 1: .*1 of 3") as caught:
        llm.generate([prompt(20)] * 3, SHORT, lora_request=[sound, LoRARequest("wild", 2, weights.parent), None])
    assert_greedy_match(oracle, caught.value.results[:1])
    assert_greedy_match(base, caught.value.results[2:])


def test_an_adapter_whose_head_is_tied_to_its_embedding(checkpoint, load, tmp_path):
    folder, model = checkpoint("gemma2")
    request, oracle = save_adapter(model, tmp_path, target_modules=["embed_tokens"], ensure_weight_tying=True)
    assert_greedy_match(oracle, load(folder, **LORA).generate(prompt(5), SHORT, lora_request=request))


def test_async_calls_name_their_adapters(adapters, device):
    folder, pairs = adapters("llama")

    async def main():
        async with AsyncLLM(folder, **OPTIONS, **LORA, device=device, num_kv_blocks=64) as llm:

            async def last(request):
                return [result async for result in llm.generate(prompt(9), SHORT, lora_request=request)][-1]

            return await asyncio.gather(*(last(request) for request, _ in pairs))

    for (_, oracle), result in zip(pairs, asyncio.run(main()), strict=True):
        assert_greedy_match(oracle, [result])
