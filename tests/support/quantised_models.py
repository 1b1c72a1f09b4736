"""Seeded quantised checkpoints in every layout, each with the float32 model that it stands for.

They are written here, so that they also exist where the makers' libraries do not. test_makers.py has those read them.
Run under torchrun, this pickles the results of the mixed batch on each checkpoint and option given.
"""

import copy
import json
import os
import pickle
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import FAMILIES, build_model

# Widths that the makers' libraries take. Three ranks get 4, 2 and 2 of its heads, and so cut a group of 64.
EVEN = transformers.LlamaConfig(
    vocab_size=288,
    hidden_size=128,
    intermediate_size=320,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=4,
    max_position_embeddings=512,
    initializer_range=0.12,
    attention_bias=True,
)
CONFIGS = FAMILIES | {"even": EVEN}


@dataclass(frozen=True)
class Form:
    layout: str
    bits: int = 8
    group: int | None = None
    height: int | None = 1
    """The outputs that share a scale. None, here and in `group`, is all of them."""
    symmetric: bool = True
    shuffled: bool = False
    scale_name: str = "weight_scale"
    input_scale: str | None = None


def _words(codes, bits):
    each = 32 // bits
    fields = F.pad(codes, (0, -codes.shape[1] % each)).unflatten(1, (-1, each))
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def _awq_words(codes):
    return _words(F.pad(codes, (0, -codes.shape[1] % 8)).unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)


def random_layer(form, outputs, inputs, size, transposed=False):
    """The stored tensors of a matrix whose weights are about `size`, and those weights."""
    group, height, centre = form.group or inputs, form.height or outputs, 2 ** (form.bits - 1)
    shape = -(-outputs // height), -(-inputs // group)
    # Projections of one input share their order. The packed ones here do not, and so cannot be one product.
    shared = None if form.layout == "packed" else torch.Generator().manual_seed(inputs)
    index = (torch.randperm(inputs, generator=shared) if form.shuffled else torch.arange(inputs)) // group
    scales = ((torch.rand(shape) + 1) * size / centre).half()
    zeros = torch.full(shape, centre)
    codes = torch.randint(2 * centre, (outputs, inputs))
    if not form.symmetric:
        zeros += torch.randint(-2, 3, shape)
        # AutoGPTQ cannot store a zero of 0.
        zeros[0, 0], zeros[-1, -1] = (
            (1 if form.layout == "gptq" else 0, 2 * centre - 1) if shape[0] > 2 else (centre,) * 2
        )
    if form.layout == "fp8":
        codes, zeros = (torch.randn(outputs, inputs) * 64).clamp(-448, 448).to(torch.float8_e4m3fn), zeros * 0
    place = torch.arange(outputs)[:, None] // height, index
    weight = (codes.float() - zeros[place]) * scales[place].float()
    return _stored(form, codes, scales, zeros, index, transposed), weight


def _stored(form, codes, scales, zeros, index, transposed):
    centre, whole = 2 ** (form.bits - 1), form.height is None
    if form.layout == "awq":
        return {"qweight": _awq_words(codes.T), "qzeros": _awq_words(zeros.T), "scales": scales.T}
    if form.layout.startswith("gptq"):
        ones = 0 if form.layout == "gptq_v2" else _words(torch.ones(1, 32 // form.bits).long(), form.bits)
        tensors = {"qweight": _words(codes, form.bits).T, "qzeros": _words(zeros.T, form.bits) - ones}
        return tensors | {"scales": scales.T, "g_idx": index.int()}
    tensors = {form.scale_name: scales.float().view(()) if whole else scales.float()}
    if form.layout == "packed":
        tensors |= {"weight_packed": _words(codes, form.bits), "weight_shape": torch.tensor(codes.shape)}
    else:
        tensors["weight"] = codes if form.layout == "fp8" else (codes - centre).char()
        tensors = {name: value.T if transposed and value.ndim else value for name, value in tensors.items()}
    if not form.symmetric:
        packed = form.layout == "packed" and form.height == 1
        tensors["weight_zero_point"] = _words(zeros.T, form.bits).T if packed else (zeros - centre).char()
    if form.shuffled:
        tensors["weight_g_idx"] = index.int()
    return tensors | ({form.input_scale: torch.tensor([0.1])} if form.input_scale else {})


def compressed(*groups, form="pack-quantized", ignore=("lm_head",)):
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": list(ignore),
    }


def group(bits, strategy, targets=("Linear",), inputs=None, form=None, **weights):
    arguments = {"num_bits": bits, "type": "int", "strategy": strategy, **weights}
    return {"targets": list(targets), "weights": arguments, "input_activations": inputs, "format": form}


def _float(strategy, inputs, **weights):
    return compressed(group(8, strategy, inputs=inputs, type="float", **weights), form="float-quantized")


_BY_TOKEN = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
_STATIC = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
_FP8, _W4, _GPTQ = Form("fp8"), Form("packed", 4, 64), Form("gptq", 4, 64)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
LAYERS = r"\.\d+\."

# Name -> the quantization_config, and the form of the matrices that each pattern is the first to find.
CASES = {
    "fp8 tensor": (
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
        {LAYERS: replace(_FP8, height=None, input_scale="input_scale")},
    ),
    "fp8 block": (
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 64], "modules_to_not_convert": ["k_proj"]},
        {"k_proj": None, LAYERS: Form("fp8", group=64, height=32, scale_name="weight_scale_inv")},
    ),
    "ct fp8 tensor": (_float("tensor", _STATIC), {LAYERS: replace(_FP8, height=None, input_scale="input_scale")}),
    "ct fp8 channel": (_float("channel", _BY_TOKEN), {LAYERS: _FP8}),
    "ct fp8 block": (_float("block", None, block_structure=[48, 64]), {LAYERS: Form("fp8", group=64, height=48)}),
    "ct w4": (compressed(group(4, "group", group_size=64)), {LAYERS: _W4}),
    "ct w4 asymmetric": (
        compressed(group(4, "group", group_size=32, symmetric=False)),
        {LAYERS: Form("packed", 4, 32, symmetric=False)},
    ),
    "ct w4 act-order": (
        compressed(group(4, "group", group_size=64, actorder="group")),
        {LAYERS: replace(_W4, shuffled=True)},
    ),
    "ct w8 channel and head": (
        compressed(group(8, "channel", symmetric=False), ignore=()),
        {f"{LAYERS}|lm_head": Form("packed", symmetric=False)},
    ),
    "ct w8 unpacked": (
        compressed(group(8, "group", group_size=16, symmetric=False), form="int-quantized"),
        {LAYERS: Form("int8", group=16, symmetric=False)},
    ),
    "ct mixed": (
        compressed(
            group(4, "group", group_size=64, form="pack-quantized"),
            group(8, "channel", [r"re:.*\.(k|up)_proj$", "Embedding"], form="pack-quantized"),
            group(8, "channel", ["model.layers.1.self_attn.k_proj"], type="float", form="naive-quantized"),
            form="mixed-precision",
            ignore=["lm_head", r"re:.*\.0\.self_attn\.v_proj"],
        ),
        {"0.self_attn.v": None, "1.self_attn.k": _FP8, "k_proj|up_proj|embed_tokens": Form("packed"), LAYERS: _W4},
    ),
    "awq": (
        AWQ | {"modules_to_not_convert": ["layers.1.mlp.gate_proj"]},
        {"1.mlp.gate_proj": None, LAYERS: Form("awq", 4, 64, symmetric=False)},
    ),
    "gptq": (GPTQ, {LAYERS: _GPTQ}),
    "gptq act-order": (
        GPTQ | {"desc_act": True, "sym": False},
        {LAYERS: replace(_GPTQ, symmetric=False, shuffled=True)},
    ),
    "gptq 8 bits by channel": (
        GPTQ | {"bits": 8, "group_size": -1, "sym": False},
        {LAYERS: Form("gptq", symmetric=False)},
    ),
    "gptq v2 and head": (
        GPTQ | {"checkpoint_format": "gptq_v2", "sym": False, "lm_head": True},
        {f"{LAYERS}|lm_head": Form("gptq_v2", 4, 64, symmetric=False)},
    ),
    "gptqmodel dynamic": (
        GPTQ
        | {"sym": False, "meta": {"quantizer": ["gptqmodel:2.2.0"]}}
        | {"dynamic": {r"-:.*\.1\..*q_proj": {}, r"+:.*(v|down)_proj": {"bits": 8, "group_size": 32}}},
        {
            r"1\..*q_proj": None,
            "v_proj|down_proj": Form("gptqmodel", 8, 32, symmetric=False),
            LAYERS: Form("gptqmodel", 4, 64, symmetric=False),
        },
    ),
}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_quantised(config, case, folder):
    """Returns the float32 model."""
    settings, forms = CASES[case]
    model = build_model(copy.deepcopy(config))
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for name, module in model.named_modules():
            form = next((form for pattern, form in forms.items() if re.search(pattern, name)), None)
            transposed = isinstance(module, transformers.Conv1D)
            if form and (transposed or isinstance(module, torch.nn.Linear | torch.nn.Embedding)):
                weight = module.weight.data.T if transposed else module.weight.data
                stored, dense = random_layer(form, *weight.shape, weight.std(), transposed)
                module.weight = torch.nn.Parameter(dense.T.contiguous() if transposed else dense)
                tensors.pop(f"{name}.weight", None)
                tensors |= {f"{name}.{part}": value.contiguous() for part, value in stored.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    edit_config(folder, quantization_config=settings)
    return model


def weights_of(folder, device, option=None):
    """A checkpoint, for loading single matrices on one rank."""
    from engine.checkpoints.tensors import open_checkpoint
    from engine.config import EngineConfig
    from engine.distributed.group import Group
    from engine.layers.runtime import Runtime
    from engine.layers.weights import Weights
    from engine.models.settings import read_settings
    from engine.native import loader

    loader.load(device)
    checkpoint = open_checkpoint(EngineConfig(folder, quantization=option), read_settings(folder).text, folder)
    return Weights(checkpoint, Runtime(Group(), None), torch.device(device), torch.float32)


def with_wide_inputs():
    """Stops the products from rounding their inputs, so that what is left to compare is the weights."""
    from engine.layers.formats import arranging, quantised

    return mock.patch.object(arranging, "Quantised", lambda *a, rounds_inputs, **k: quantised.Quantised(*a, **k))


def main(device, out, *jobs):
    from oracle import OPTIONS, mixed_batch

    from engine import LLM

    results, ranks = [], int(os.environ["WORLD_SIZE"])
    for folder, option in map(json.loads, jobs):
        options = {"tensor_parallel_size": ranks, "device": device, "num_kv_blocks": 256, "quantization": option}
        with with_wide_inputs(), LLM(folder, **options, **OPTIONS) as llm:
            results.append(llm.generate(*mixed_batch()))
    if os.environ["RANK"] == "0":
        Path(out).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
