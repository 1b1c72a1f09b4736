"""Quantised checkpoints, and ordinary ones that are rounded as they load, against the float32 models they stand for."""

import copy
import json
import pickle
import shutil
from dataclasses import replace

import pytest
import quantised_models
import torch
import torch.nn.functional as F
import transformers
from oracle import GREEDY, TOLERANCE, assert_greedy_match, logprobs, prompt, rounding_error, worst_error
from quantised_models import AWQ, CASES, EVEN, GPTQ, edit_config, weights_of, with_wide_inputs
from tiny_models import FAMILIES
from torchrun_job import torchrun

from engine import SamplingParams
from engine.distributed.group import Group
from engine.distributed.sharding import share
from engine.errors import ModelError
from engine.layers.formats import arranging
from engine.layers.formats.composite import Gathered, Joined
from engine.layers.formats.loading import Projection, input_share, load_matrix
from engine.layers.formats.rounding import round_weights

WIDTHS = ["fp8", "int8", "int4"]
# One of each way to store a matrix. The families' own widths are no multiples of a block, or even of a word.
LAYOUTS = ["fp8 block", "ct w4 asymmetric", "awq", "gptq act-order"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def generate(llm):
    """A prompt in two chunks, all of it scored, and decodes enough for a replay."""
    return llm.generate(prompt(60), SamplingParams(**GREEDY, max_tokens=7, prompt_logprobs=1))


def matrices(llm):
    model = llm._engine.executor.runner.model
    blocks = [model.head, *(block for layer in model.layers for block in (layer.attention, layer.mlp))]
    return [matrix for block in blocks for matrix in block.matrices]


def rounded(model, width):
    model = copy.deepcopy(model)
    tables = {model.get_input_embeddings(), model.get_output_embeddings()}
    seen = {weight for name, weight in model.named_parameters() if ".router." in name or "expert_gate" in name}
    for module in model.modules():
        transposed = isinstance(module, transformers.Conv1D)
        if (transposed or isinstance(module, torch.nn.Linear) or module in tables) and module.weight not in seen:
            seen.add(module.weight)
            if not (module in tables and width == "fp8"):
                weight = module.weight.data.T if transposed else module.weight.data
                codes = round_weights(F.pad(weight, (0, -weight.shape[1] % 32)), "int8" if module in tables else width)
                weight.copy_(codes.dense()[:, : weight.shape[1]])
    stacks = (each for name, each in model.named_parameters() if each.ndim == 3 and "conv1d" not in name)
    for weight in (experts.data.flatten(0, 1) for experts in stacks):
        weight.copy_(round_weights(F.pad(weight, (0, -weight.shape[1] % 32)), width).dense()[:, : weight.shape[1]])
    return model


@pytest.mark.parametrize("case", CASES)
def test_each_scheme_matches_the_weights_that_it_stands_for(quantised, load, warned, monkeypatch, case):
    monkeypatch.setattr(arranging, "_AT_ONCE", {"cpu": 128 * 100, "cuda": 128 * 100})  # In pieces that cut words.
    folder, model = quantised(case)
    assert_greedy_match(model, generate(load(folder)))
    assert ["static activation scales" in message for message in warned()] == [True] * case.endswith("tensor")


@pytest.mark.parametrize(
    ("family", "case"),
    [
        (family, case) if family == "gpt2" or (family, case) == ("gemma4", "awq") else slow(family, case)
        for family in FAMILIES
        for case in LAYOUTS
    ],
)
def test_every_family_loads_in_every_layout(quantised, load, warned, family, case):
    folder, model = quantised(case, family)
    assert_greedy_match(model, generate(load(folder)))
    assert warned() == []


@pytest.mark.parametrize(
    ("family", "width"),
    [
        (family, width) if family == "llama" or (family, width) == ("gpt2", "int4") else slow(family, width)
        for family in FAMILIES
        for width in WIDTHS
    ],
)
def test_an_ordinary_checkpoint_is_rounded_as_it_loads(checkpoint, load, warned, family, width):
    folder, model = checkpoint(family)
    with with_wide_inputs():
        results = generate(load(folder, quantization=width))
    assert_greedy_match(rounded(model, width), results)
    assert worst_error(model, results) > 0.01
    assert warned() == []


@pytest.mark.parametrize("width", ["int8", "int4"])
def test_rounded_inputs_cost_less_than_twice_what_8_bit_weights_do(checkpoint, load, width):
    folder, model = checkpoint("llama")
    results = generate(load(folder, quantization=width))
    tokens = results[0].prompt_token_ids + results[0].outputs[0].token_ids
    weights_cost = (logprobs(rounded(model, "int8"), tokens) - logprobs(model, tokens)).abs().max()
    assert worst_error(rounded(model, width), results) < 2 * weights_cost


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_several_ranks_hold_the_same_weights_as_one(quantised, checkpoint, device, tmp_path, ranks):
    jobs = [(*quantised(case), None) for case in CASES]
    jobs += [(*quantised(case, family), None) for family in ("gpt2", "llama", "gemma4") for case in LAYOUTS]
    for folder, model in map(checkpoint, ("gpt2", "llama")):
        jobs += [(folder, rounded(model, width), width) for width in WIDTHS]
    arguments = [json.dumps([str(folder), option]) for folder, _, option in jobs]
    job = torchrun(quantised_models.__file__, device, tmp_path / "results", *arguments, ranks=ranks)
    assert job.returncode == 0, job.stderr
    for (_, model, _), results in zip(jobs, pickle.loads((tmp_path / "results").read_bytes()), strict=True):
        # Random codes make Gemma 4 amplify rounding: transformers' own float32 is 7e-5 from its float64.
        assert_greedy_match(model, results, tolerance=3e-4 if model.config.model_type == "gemma4_text" else TOLERANCE)


@pytest.mark.parametrize("ranks", [2, 3, 7, 64])
@pytest.mark.parametrize("case", [*LAYOUTS, "ct w8 unpacked", "int4", "fp8"])
def test_any_share_of_rows_or_columns_holds_those_weights(quantised, checkpoint, device, case, ranks):
    """Without the ranks' processes, and with shares as small as one column, or no row."""
    folder, model = checkpoint("llama") if case in WIDTHS else quantised(case, "llama")
    layer = "model.layers.0.mlp.down_proj"
    expected = (rounded(model, case) if case in WIDTHS else model).get_submodule(layer).weight.data
    weights, (outputs, inputs) = weights_of(folder, device, case if case in WIDTHS else None) / layer, expected.shape
    x = torch.eye(inputs, device=device)
    for rank in {0, ranks // 2, ranks - 1}:
        rows, columns = range(outputs)[share(outputs + ranks - 1, rank, ranks).start :][:9], share(inputs, rank, ranks)
        with with_wide_inputs():
            matrix = load_matrix([Projection(weights, outputs, rows)], inputs, columns, bias=False, padding=2)
        wanted = F.pad(expected[list(rows)][:, columns], (0, 0, 0, 2))
        torch.testing.assert_close(matrix(x[: len(columns), : len(columns)].contiguous()).T.cpu(), wanted)
        torch.testing.assert_close(matrix.lookup(torch.arange(len(wanted), device=device)).cpu(), wanted)


@pytest.mark.parametrize(
    ("case", "ranks", "stops"),
    [
        ("gptq", 3, [128, 256, 320]),
        ("gptq", 8, [64, 128, 160, 192, 224, 256, 288, 320]),
        ("ct fp8 channel", 3, [128, 224, 320]),
    ],
)
def test_the_mlp_is_shared_out_in_whole_groups_or_blocks(quantised, case, ranks, stops):
    down = weights_of(quantised(case)[0], "cpu") / "model.layers.0.mlp.down_proj"
    runtimes = [replace(down.runtime, group=Group(rank, ranks)) for rank in range(ranks)]
    shares = [input_share(replace(down, runtime=runtime), 128, 320) for runtime in runtimes]
    assert shares == list(map(range, [0, *stops], stops))


@pytest.mark.parametrize("span", [slice(None), slice(100), slice(128, None), slice(130, 200), slice(256, None)])
def test_some_outputs_of_projections_that_differ_are_those_of_the_whole(quantised, device, span):
    folder, model = quantised("ct mixed")
    attention, weights = model.model.layers[0].self_attn, weights_of(folder, device) / "model.layers.0.self_attn"
    layers = {name: attention.get_submodule(name) for name in ("q_proj", "k_proj", "v_proj")}
    parts = [Projection(weights / name, each.out_features, range(each.out_features)) for name, each in layers.items()]
    matrix, x = load_matrix(parts, 128, range(128), bias=True), torch.randn(3, 128)
    expected = torch.cat([each(x) for each in layers.values()], 1)[:, span]
    torch.testing.assert_close(matrix.outputs(span)(x.to(device)).cpu(), expected, atol=1e-4, rtol=0)
    rows = torch.cat([each.weight for each in layers.values()])
    torch.testing.assert_close(matrix.lookup(torch.arange(256, device=device)).cpu(), rows)


@pytest.mark.parametrize("case", ["gptq", "ct fp8 channel", "ct mixed", "gptq act-order"])
def test_dummy_weights_take_the_forms_of_real_ones_and_stay_narrow(quantised, load, tmp_path, case):
    folder, model = quantised(case)
    shutil.copy(folder / "config.json", tmp_path)
    real, dummy = load(folder), load(tmp_path, load_format="dummy")
    assert [type(matrix) for matrix in matrices(dummy)] == [type(matrix) for matrix in matrices(real)]
    wrappers = {type(matrix) for matrix in matrices(real)} & {Gathered, Joined}
    assert wrappers == {"ct mixed": {Joined}, "gptq act-order": {Gathered}}.get(case, set())
    count = sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim == 2)
    most = {"ct fp8 channel": 9.5, "ct mixed": 8.5}.get(case, 5.5)
    for llm in (real, dummy):
        assert 4 <= 8 * sum(matrix.nbytes for matrix in matrices(llm)[1:]) / count <= most
    assert -60 < generate(dummy)[0].outputs[0].cumulative_logprob < 0


@pytest.mark.parametrize(("width", "layers", "head"), [("fp8", 8, 32), ("int8", 8, 8), ("int4", 4, 8)])
def test_dummy_weights_are_rounded_too(load, tmp_path, width, layers, head):
    EVEN.save_pretrained(tmp_path)
    plain, narrow = (matrices(load(tmp_path, load_format="dummy", quantization=each)) for each in (None, width))
    bits = [32 * ours.nbytes / theirs.nbytes for ours, theirs in zip(narrow, plain, strict=True)]
    assert bits == pytest.approx([head + 0.75] + [layers + 0.75] * 8, abs=0.75)


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16)], ids=str)
@pytest.mark.parametrize("case", ["gptq act-order", slow("ct mixed"), slow("awq"), slow("ct fp8 block")])
def test_sixteen_bit_activations_lose_no_more_than_in_transformers(quantised, load, case, dtype):
    folder, model = quantised(case)
    results = generate(load(folder, dtype=dtype))
    assert worst_error(model, results) < 2 * rounding_error(model, results, dtype)


@pytest.mark.parametrize(
    ("case", "file", "older"),
    [
        (
            "gptq act-order",
            "quantize_config.json",
            {"bits": 4, "group_size": 64, "desc_act": True, "damp_percent": 0.1},
        ),
        ("awq", "quant_config.json", {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}),
        ("ct w4", "config.json", None),
    ],
)
def test_settings_are_found_where_older_tools_kept_them(quantised, copied, load, warned, case, file, older):
    folder = copied(case)
    edit_config(folder, quantization_config=None, compression_config=None if older else CASES[case][0])
    if older:
        (folder / file).write_text(json.dumps(older), encoding="utf-8-sig")
    assert_greedy_match(quantised(case)[1], generate(load(folder)))
    assert warned() == []


def test_leftovers_of_quantisers_are_accepted_only_where_they_change_nothing(quantised, copied, load, warned):
    layer = "model.layers.0"
    harmless = {f"{layer}.mlp.up_proj.bias": torch.zeros(320), f"{layer}.self_attn.k_scale": torch.ones(1)}
    edit_config(folder := copied("gptq", harmless), quantization_config=GPTQ | {"novelty": 1, "unset": None})
    assert_greedy_match(quantised("gptq")[1], generate(load(folder)))
    assert ["sets novelty, which" in message for message in warned()] == [True]
    with pytest.raises(ModelError, match=f"hold {layer}.mlp.act, {layer}.mlp.up_proj.bias, which"):
        load(copied("gptq", {f"{layer}.mlp.{name}": torch.ones(320) for name in ("act.scales", "up_proj.bias")}))


def test_settings_that_outlived_their_quantised_weights_are_reported(checkpoint, edited, load, warned):
    assert_greedy_match(checkpoint("llama")[1], generate(load(edited("llama", quantization_config=AWQ))))
    assert ["no layer is stored quantised" in message for message in warned()] == [True]


@pytest.mark.parametrize("case", ["ct w8 channel and head", "gptq v2 and head"])
def test_a_quantised_head_is_used_though_the_config_ties_it(quantised, copied, load, warned, case):
    folder = copied(case)
    edit_config(folder, tie_word_embeddings=True)
    assert_greedy_match(quantised(case)[1], generate(load(folder)))
    assert ["lm_head has weights of its own" in message for message in warned()] == [True]
