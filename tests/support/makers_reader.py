"""Run in the makers' environment: their own libraries write and read quantised checkpoints.

`ORDINARY WRITTEN FOLDER...` has GPTQModel quantise the first folder into the second. Beside that checkpoint and each
other one it then saves `makers.pt`, the matrices as their maker reads them.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
from awq.utils.packing_utils import dequantize_gemm
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file

# GPTQModel imports torchvision for one model that sees, and no torchvision is locked for torch's CPU build.
sys.modules |= {f"torchvision{part}": mock.Mock() for part in ("", ".transforms", ".transforms.functional")}
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig  # noqa: E402


def quantise(ordinary, written):
    settings = QuantizeConfig(bits=4, group_size=64, desc_act=True, sym=False, device="cpu", offload_to_disk=False)
    model = GPTQModel.load(ordinary, settings)
    tokens = torch.randint(3, 256, (16, 1, 64), generator=torch.Generator().manual_seed(0))
    model.quantize([{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in tokens])
    model.save(written)


def quantised_layers(folder, codes):
    layers = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        layer, _, part = name.rpartition(".")
        layers.setdefault(layer, {})[part] = tensor
    return {layer: tensors for layer, tensors in layers.items() if codes in tensors}


def read_awq(folder, settings):
    sizes = settings["bits"], settings["group_size"]
    return {
        name: dequantize_gemm(tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), *sizes).T
        for name, tensors in quantised_layers(folder, "qweight").items()
    }


def read_gptq(folder, settings):
    model = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.GPTQ_TORCH, dtype=torch.float16).model.float()
    return {name: layer.dequantize_weight().T for name, layer in model.named_modules() if hasattr(layer, "qweight")}


def read_compressed_tensors(folder, settings):
    (scheme,) = map(QuantizationScheme.model_validate, settings["config_groups"].values())
    layers = quantised_layers(folder, "weight_packed").items()
    return {name: PackedQuantizationCompressor.decompress(tensors, scheme)["weight"] for name, tensors in layers}


READERS = {"awq": read_awq, "gptq": read_gptq, "compressed-tensors": read_compressed_tensors}

if __name__ == "__main__":
    quantise(*sys.argv[1:3])
    for folder in map(Path, sys.argv[2:]):
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        torch.save(READERS[settings["quant_method"]](folder, settings), folder / "makers.pt")
