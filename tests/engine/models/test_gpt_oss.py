import re

import pytest
import torch
from any_model import save_any
from oracle import GREEDY, TOLERANCE, assert_greedy_match, mixed_batch, prompt, worst_error
from quantised_models import edit_config
from safetensors.torch import load_file, save_file
from tiny_models import GPT_OSS
from torchrun_job import run_on_two_ranks

from engine import SamplingParams
from engine.layers.formats.quantised import FP4_SIZES

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
SCORED = SamplingParams(**GREEDY, max_tokens=8, prompt_logprobs=1)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return folder, save_any(GPT_OSS, folder)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """In the published format."""
    folder = tmp_path_factory.mktemp("narrow")
    model, tensors = save_any(GPT_OSS, folder), load_file(folder / "model.safetensors")
    values, generator = torch.tensor([*FP4_SIZES, *(-size for size in FP4_SIZES)]), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        exponents = torch.randint(120, 123, codes.shape[:3], generator=generator)
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        tensors[f"{name}_scales"] = exponents.byte()
        model.get_parameter(name).data = (values[codes] * 2.0 ** (exponents[..., None] - 127)).flatten(2).mT
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config=MXFP4)
    return folder, model


def test_one_rank_matches_transformers(wide, load, warned):
    folder, model = wide
    assert_greedy_match(model, load(folder).generate(*mixed_batch()))
    assert warned() == []


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
def test_mxfp4_experts_stay_narrow(wide, narrow, load, model_impl):
    folder, model = narrow
    llm = load(folder, model_impl=model_impl)
    assert_greedy_match(model, llm.generate(prompt(60), SCORED))
    assert llm.limits.step_bytes < 0.7 * load(wide[0]).limits.step_bytes


def test_in_sixteen_bits_most_tokens_stay_close(narrow, load):
    """Rounding changes a few tokens' experts, so one token is scored in each of several prompts."""
    folder, model = narrow
    results = load(folder, dtype="bfloat16").generate(
        [prompt(30, seed) for seed in range(7)], SamplingParams(**GREEDY, max_tokens=1)
    )
    assert TOLERANCE < sorted(worst_error(model, [result]) for result in results)[3] < 0.15


@pytest.mark.slow
def test_two_ranks_match_transformers(wide, narrow, device, tmp_path):
    results = run_on_two_ranks(device, [wide[0], narrow[0]], tmp_path)[0]
    for folder, model in (wide, narrow):
        assert_greedy_match(model, results[folder][0])
