"""The CPU's packed matrices, as models use them."""

import copy

import pytest
import torch
import transformers
from oracle import OPTIONS, assert_greedy_match, mixed_batch
from safetensors.torch import load_file, save_file
from tiny_models import FAMILIES, build_model

from engine import LLM
from engine.layers.formats.packed import PackedLinear, pack


def converted(family, dtype):
    """On a copy of the config, because saving writes the type into it."""
    return build_model(copy.deepcopy(FAMILIES[family])).to(dtype)


def step_bytes(folder, **options):
    with LLM(folder, device="cpu", **OPTIONS, **options) as llm:
        return llm.limits.step_bytes


def matrix_elements(model):
    return sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))


def assert_matches_float32_oracle(folder):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with LLM(folder, device="cpu", **OPTIONS) as llm:
        assert_greedy_match(oracle, llm.generate(*mixed_batch()))


@pytest.mark.parametrize(
    ("family", "dtype"), [("gpt2", torch.float16), ("opt-350m", torch.float16), ("gemma4", torch.bfloat16)]
)
def test_sixteen_bit_checkpoints_match_the_float32_oracle(tmp_path, family, dtype):
    converted(family, dtype).save_pretrained(tmp_path)
    assert_matches_float32_oracle(tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_matrices_stay_in_the_checkpoints_type(tmp_path, dtype, load_format):
    model = converted("llama", dtype)
    model.save_pretrained(tmp_path)
    assert step_bytes(tmp_path, load_format=load_format) == matrix_elements(model) * dtype.itemsize


def test_projections_of_different_types_are_joined_without_rounding(edited):
    path = edited("llama") / "model.safetensors"
    types = {"q_proj": torch.bfloat16, "k_proj": torch.float16, "v_proj": torch.float16, "gate_proj": torch.bfloat16}
    weights = {name: value.to(types.get(name.split(".")[-2], value.dtype)) for name, value in load_file(path).items()}
    save_file(weights, path)
    assert_matches_float32_oracle(path.parent)


@pytest.mark.parametrize("span", [slice(24), slice(24, None), slice(16, 32), slice(17, 18), slice(41, None)])
def test_some_of_the_outputs_may_start_and_end_inside_a_panel(span):
    x, linear = torch.randn(3, 8), PackedLinear(pack(torch.randn(48, 8)), range(41), torch.float32)
    linear.bias = torch.randn(41)
    assert torch.equal(linear.outputs(span)(x), linear(x)[:, span])
