"""Seeded adapters, made and saved by PEFT. Unmerged, they are their own oracle."""

import copy
import re
import warnings

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from engine import LoRARequest


def everything(model):
    """The paths of all linear layers and tables."""
    modules = model.named_modules()
    kinds = torch.nn.Linear, torch.nn.Embedding, Conv1D
    # PEFT takes the projections of a plain layer in Qwen3-MoE for those of its experts.
    left = r"embed_positions|\.mlp\." if model.config.model_type in ("qwen3_moe", "qwen3_next") else "embed_positions"
    return [path for path, module in modules if isinstance(module, kinds) and not re.search(left, path)]


def save_adapter(model, folder, seed=0, *, strength=0.3, **settings):
    """Returns a request for it, and a copy of the model with it. PEFT would start it at zero, which shows nothing."""
    peft = pytest.importorskip("peft")
    settings = {"r": 4, "lora_alpha": 6, "target_modules": everything(model), **settings}
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings)).eval()
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                spread = 0.3 if "lora_embedding_A" in name else parameter.shape[-1] ** -0.5
                parameter.data.normal_(std=spread * strength**0.5)
        adapted.save_pretrained(folder)
    return LoRARequest(folder.name, seed + 1, str(folder)), adapted
