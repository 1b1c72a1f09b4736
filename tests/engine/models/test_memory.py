"""What loading adds to the peak resident memory, which Linux lets a process reset."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from oracle import GREEDY, OPTIONS, assert_greedy_match, mixed_batch, prompt
from safetensors.torch import save_file
from tiny_models import FAMILIES, build_model

from engine import LLM, SamplingParams
from engine.checkpoints import tensors as checkpoint_module
from engine.layers.decoder import Decoder


def status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def save(config, weights, folder, form):
    config.save_pretrained(folder)
    if form == "bin":
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(("form", "route"), [("safetensors", "auto"), ("bin", "auto"), ("safetensors", "transformers")])
def test_the_peak_stays_near_the_checkpoints_size_beside_a_huge_cache(checkpoint, tmp_path, form, route):
    """The head is a third of this model and is read last, when a second copy of it would count in full."""
    config = transformers.LlamaConfig(
        vocab_size=40_000, hidden_size=512, intermediate_size=2048, num_hidden_layers=5, num_attention_heads=8
    )
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()
    weights = {name: torch.full(value.shape, 0.01, dtype=torch.bfloat16) for name, value in shapes.items()}
    size = sum(value.nbytes for value in weights.values())
    save(config, weights, tmp_path, form)

    def run(folder):
        with LLM(folder, device="cpu", num_kv_blocks=4096, model_impl=route, **OPTIONS) as llm:
            llm.generate(prompt(16), SamplingParams(temperature=0, max_tokens=8))

    run(checkpoint("llama")[0])  # The libraries' own code is paged in.
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        pytest.skip("this kernel cannot reset the peak")
    before = status("VmRSS")
    run(tmp_path)
    assert size * 0.9 < status("VmHWM") - before < size * 1.2


@pytest.mark.parametrize(("family", "form"), [("gpt2", "safetensors"), ("qwen2", "bin")])
def test_tensors_that_are_read_in_pieces_arrive_whole(monkeypatch, tmp_path, family, form):
    monkeypatch.setattr(checkpoint_module, "_LEAST_WINDOW_BYTES", 1)
    model = build_model(FAMILIES[family])
    save(model.config, {name: value.clone() for name, value in model.state_dict().items()}, tmp_path, form)
    with LLM(tmp_path, device="cpu", **OPTIONS) as llm:
        assert_greedy_match(model, llm.generate(*mixed_batch()))


def test_logits_come_in_small_groups_and_reach_the_right_sequences(checkpoint, monkeypatch):
    folder, model = checkpoint("llama")
    rows, logits = [], Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda self, hidden: rows.append(len(hidden)) or logits(self, hidden))
    with LLM(folder, device="cpu", skip_tokenizer_init=True, num_kv_blocks=64) as llm:
        results = llm.generate([prompt(3, seed) for seed in range(40)], SamplingParams(**GREEDY, max_tokens=2))
    assert rows == [32, 8, 32, 8]
    assert_greedy_match(model, results)
