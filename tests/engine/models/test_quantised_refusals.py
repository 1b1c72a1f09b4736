"""Schemes that cannot run, and damaged ones."""

import shutil

import pytest
import torch
from mutations import mutate_file, mutated_settings, mutated_tensors, outcomes
from oracle import OPTIONS
from quantised_models import AWQ, CASES, EVEN, GPTQ, compressed, edit_config, group, weights_of
from safetensors.torch import load_file, save_file

from engine import LLM
from engine.checkpoints.files import ModelFiles
from engine.checkpoints.quantisation import choose_quantisation
from engine.errors import ConfigError, ModelError
from engine.layers.formats.loading import Projection, load_matrix
from engine.models.settings import read_settings

FP8, W4 = {"quant_method": "fp8"}, CASES["ct w4"][0]
INT8 = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
LAYER = "model.layers.0.mlp.down_proj"


@pytest.fixture
def unfetched(tmp_path, monkeypatch):
    """Loads a model that has only its settings, and fails if it gets as far as asking for weights."""
    monkeypatch.delattr(ModelFiles, "fetch_weights")

    def load(settings, others=None, **options):
        EVEN.save_pretrained(tmp_path)
        edit_config(tmp_path, quantization_config=settings, **others or {})
        LLM(tmp_path, device="cpu", **OPTIONS, **options)

    return load


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes', which is not supported. Use FP8"),
        ({"load_in_4bit": True}, "'bitsandbytes'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "'modelopt'"),
        ({"bits": 4}, "quant_method must be a name"),
        (FP8 | {"fmt": "e5m2"}, "'e5m2'"),
        (FP8 | {"kv_cache_scheme": "static"}, "KV cache .kv_cache_scheme"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size must be a pair"),
        (FP8 | {"activation_scheme": "learnt"}, "activation_scheme must be one of dynamic, static"),
        (FP8 | {"ignored_layers": "lm_head"}, "ignored_layers must be a list of names"),
        (AWQ | {"version": "GEMV"}, "'gemv' layout"),
        (AWQ | {"version": None, "backend": "llm-awq"}, "'llm-awq' layout"),
        (AWQ | {"bits": 8}, "AWQ weights of 8 bits"),
        (GPTQ | {"bits": 3}, "weights of 3 bits"),
        (GPTQ | {"dynamic": {".*mlp": {"bits": 2}}}, "weights of 2 bits"),
        (GPTQ | {"dynamic": {"(": {}}}, "regular expressions.*not '\\('"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin' layout"),
        (GPTQ | {"is_marlin_format": True}, "Marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "packed into int16"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"online_hadamard": True}, "the setting online_hadamard"),
        (GPTQ | {"activation": {"method": "fp8"}}, "quantised activations"),
        (GPTQ | {"group_size": 4}, "group_size, unless -1, must be an integer from 16"),
        (GPTQ | {"desc_act": "false"}, "desc_act must be True or False"),
        (compressed(group(8, "channel", inputs=INT8), form="int-quantized"), "W8A8, with int weights and int input"),
        (compressed(group(4, "channel", inputs=INT8 | {"type": "float"})), "W4A8"),
        (compressed(group(4, "tensor_group", type="float"), form="nvfp4-pack-quantized"), "'nvfp4-pack-quantized'"),
        (compressed(group(4, "channel", type="float")), "float weights of 4 bits"),
        (compressed(group(3, "channel")), "weights of 3 bits"),
        (compressed(group(8, "attn_head")), "scales by 'attn_head'"),
        (compressed(group(8, "channel") | {"output_activations": INT8}), "output_activations"),
        (compressed({"targets": ["LlamaAttention"], "input_activations": INT8}), "quantised activations"),
        (compressed(), "config_groups must be one group or more"),
        (W4 | {"format": "marlin-24"}, "'marlin-24'"),
        (W4 | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (W4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity in the format 'sparse-24-bitmask'"),
        (W4 | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (W4 | {"quantization_status": "calibration"}, "quantization_status is 'calibration'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_scheme_is_refused_by_name_before_the_weights_are_fetched(unfetched, settings, message):
    with pytest.raises(ModelError, match=message):
        unfetched(settings)


def test_schemes_that_config_json_does_not_name_are_refused_by_name_too(unfetched, tmp_path):
    mlx = {"group_size": 64, "bits": 4}
    with pytest.raises(ModelError, match="'mlx', which is not supported"):
        unfetched(mlx, {"quantization": mlx})
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    with pytest.raises(ModelError, match="'modelopt', which is not supported"):
        unfetched(None)


@pytest.mark.parametrize(
    ("settings", "option"),
    [(None, "awq"), (None, "FP8"), (None, ""), (AWQ, "gptq"), (AWQ, "int4"), (W4, "fp8"), (FP8, "fp8_marlin")],
)
def test_an_option_that_disagrees_with_the_checkpoint_is_refused_as_early(unfetched, settings, option):
    with pytest.raises(
        ConfigError, match=f"quantization cannot be '{option}'.*{'already' if settings else 'not'} quan"
    ):
        unfetched(settings, quantization=option)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("awq", ["awq", "awq_marlin"]),
        ("gptq", ["gptq", "gptq_marlin"]),
        ("fp8 block", ["fp8"]),
        ("ct fp8 channel", ["fp8", "compressed-tensors"]),
        ("ct w4", ["compressed-tensors"]),
    ],
)
def test_an_option_may_name_what_the_checkpoint_is(quantised, case, options):
    settings = read_settings(quantised(case)[0]).text
    assert [choose_quantisation(settings, each) for each in options] == [choose_quantisation(settings, None)] * len(
        options
    )


def poisoned(value):
    def change(tensor):
        tensor.view(-1)[-1] = value
        return tensor

    return change


def read_layer(folder, option=None):
    weights = weights_of(folder, "cpu", option) / LAYER
    return load_matrix([Projection(weights, 128, range(128))], 320, range(320), bias=False)


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        ("gptq", "qweight", torch.t, r"has the shape \(128, 40\), but config.json implies \(40, 128\)"),
        ("gptq", "qweight", torch.Tensor.long, "has the type torch.int64, but config.json implies torch.int32"),
        ("gptq", "g_idx", poisoned(5), "holds a group outside 0 to 4"),
        ("gptq", "g_idx", poisoned(-1), "holds a group outside 0 to 4"),
        ("gptq", "scales", poisoned(torch.inf), "holds NaN or an infinity"),
        ("gptq act-order", "g_idx", None, ""),
        ("awq", "qzeros", None, ""),
        ("awq", "scales", lambda scales: scales[:1], r"has the shape \(1, 128\)"),
        ("ct w4", "weight_scale", lambda scales: scales[:, :1], r"has the shape \(128, 1\)"),
        ("ct w4", "weight_shape", poisoned(319), r"is \(128, 319\), but config.json implies \(128, 320\)"),
        ("ct w4 asymmetric", "weight_zero_point", None, ""),
        ("ct fp8 channel", "weight_scale", lambda scales: scales.view(2, 64), r"has the shape \(2, 64\)"),
        ("ct fp8 channel", "weight_scale", poisoned(torch.nan), "holds NaN"),
        ("ct fp8 channel", "weight", torch.Tensor.bfloat16, "has the type torch.bfloat16"),
        ("ct fp8 channel", "weight", poisoned(torch.nan), "holds NaN"),
    ],
)
def test_a_damaged_tensor_is_named(quantised, copied, case, name, change, message):
    name = f"{LAYER}.{name}"
    tensor = change and change(load_file(quantised(case)[0] / "model.safetensors")[name].clone())
    with pytest.raises(ModelError, match=f"{name} {message}" if change else f"lack {name}"):
        read_layer(copied(case, {name: tensor}))


def test_fp8_weights_without_their_scales_are_refused(copied):
    with pytest.raises(ModelError, match=f"{LAYER}.weight is quantised to torch.float8_e4m3fn, but it has no scales"):
        read_layer(copied("ct fp8 channel", {f"{LAYER}.weight_scale": None}))


@pytest.mark.parametrize("option", [None, "int4"])
@pytest.mark.parametrize("case", ["fp8 block", "ct w4", "awq"])
def test_quantised_weights_without_their_settings_are_refused(copied, case, option):
    edit_config(folder := copied(case), quantization_config=None)
    with pytest.raises(ModelError, match=r"is quantised.*config\.json has no quantization_config"):
        read_layer(folder, option)


def test_a_layer_that_is_listed_as_left_alone_cannot_be_quantised(copied):
    edit_config(folder := copied("awq"), quantization_config=AWQ | {"modules_to_not_convert": ["down_proj"]})
    with pytest.raises(ModelError, match=f"{LAYER} is stored quantised, but quantization_config leaves it alone"):
        read_layer(folder)


@pytest.mark.parametrize("width", ["fp8", "int8", "int4"])
def test_a_weight_that_is_not_finite_cannot_be_rounded(tmp_path, width):
    EVEN.save_pretrained(tmp_path)
    save_file({f"{LAYER}.weight": poisoned(torch.nan)(torch.ones(128, 320))}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=f"{LAYER}.weight holds NaN"):
        read_layer(tmp_path, width)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 1500), marks=pytest.mark.slow)], ids=len)
def test_a_mutated_checkpoint_loads_or_is_refused(quantised, tmp_path, seeds):
    folders, weights = {case: quantised(case)[0] for case in CASES}, tmp_path / "model.safetensors"

    def attempt(chance):
        case, part = chance.choice(list(CASES)), chance.choice(["settings", "tensors", "file"])
        settings, tensors = CASES[case][0], load_file(folders[case] / weights.name)
        tensors = {name: each for name, each in tensors.items() if LAYER in name}
        shutil.copy(folders[case] / "config.json", tmp_path)
        edit_config(
            tmp_path, quantization_config=mutated_settings(settings, chance) if part == "settings" else settings
        )
        save_file(mutated_tensors(tensors, chance) if part == "tensors" else tensors, weights)
        if part == "file":
            mutate_file(weights, chance)
        return read_layer(tmp_path)(torch.ones(1, 320)).shape

    assert outcomes(seeds, attempt, ModelError) == {(1, 128), "refused"}
