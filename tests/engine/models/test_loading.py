import json
import os
import re

import pytest
import torch
from oracle import GREEDY, OPTIONS, assert_greedy_match, prompt
from safetensors.torch import load_file, save_file

from engine import LLM, SamplingParams
from engine.errors import ConfigError, ModelError


def generate(folder, **options):
    with LLM(folder, **{**OPTIONS, "device": "cpu", **options}) as llm:
        return llm.generate(prompt(20), SamplingParams(**GREEDY, max_tokens=3))


@pytest.fixture
def weights(checkpoint):
    return lambda family: load_file(checkpoint(family)[0] / "model.safetensors")


def test_sharded_safetensors_load(checkpoint, tmp_path):
    _, model = checkpoint("llama")
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_greedy_match(model, generate(tmp_path))


@pytest.mark.parametrize("form", ["archive", "legacy", "sharded"])
@pytest.mark.parametrize(("family", "prefix"), [("opt-350m", "model."), ("gpt2", "transformer.")])
def test_bin_weights_load_without_their_prefix(checkpoint, edited, weights, family, prefix, form):
    folder = edited(family)
    (folder / "model.safetensors").unlink()
    tensors = {name.removeprefix(prefix): tensor for name, tensor in weights(family).items()}
    files = {name: f"part-{i % 2}.bin" if form == "sharded" else "pytorch_model.bin" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        torch.save(part, folder / file, _use_new_zipfile_serialization=form != "legacy")
    if form == "sharded":
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_greedy_match(checkpoint(family)[1], generate(folder))


def test_bin_weights_cannot_run_code(edited, tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = edited("opt")
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Planted()}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="could run code"):
        generate(folder)
    assert not (tmp_path / "ran").exists()


NAME = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (None, f"lack {NAME}"),
        (torch.zeros(96, 131), r"shape \(96, 131\), but config.json implies \(131, 96\)"),
        (torch.zeros(131, 96, dtype=torch.int8), "quantised"),
    ],
)
def test_a_bad_weight_is_an_error(edited, weights, replacement, message):
    folder = edited("llama")
    tensors = weights("llama") | {NAME: replacement}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        generate(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "novel"}, "'novel', which transformers .* does not know"),
        ({"model_type": ...}, "model_type None"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "only causal language models"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq'.*FP8, W4A16"),
        ({"rope_parameters": {"rope_type": "novel", "rope_theta": 1e4}}, "'novel'.*linear, llama3, yarn"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config varies intermediate_size"),
        (
            {"layer_types": ["full_attention", "chunked_attention", "full_attention"]},
            "layer_types.*'chunked_attention'",
        ),
        ({"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
        ({"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ({"is_encoder_decoder": True}, "is_encoder_decoder"),
        ({"is_causal": "false"}, "is_causal must be True or False, not 'false'"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        (
            {"model_type": "gemma3_text", "rope_parameters": ..., "use_bidirectional_attention": True},
            "use_bidirectional",
        ),
        ({"hidden_act": "mish"}, "'mish'.*silu"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be an integer of at least 1, not 0. Mend it"),
        ({"head_dim": -8}, "head_dim must be"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps must be"),
        ({"model_type": "mistral", "sliding_window": -1}, "sliding_window must be"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 0}}, "rope_theta must be a number above 0,"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": "2.0"}}, "factor must be"),
        # Depending on its release and huggingface_hub's, transformers may refuse this first.
        ({"architectures": [1]}, "only causal language models|field 'architectures'"),
        ({"num_key_value_heads": 4}, "do not divide"),
        ({"num_key_value_heads": 0}, "at least 1"),
    ],
    ids=str,
)
def test_an_unsupported_config_is_refused_with_what_is_supported(edited, change, message):
    with pytest.raises(ModelError, match=message):
        generate(edited("llama", **change))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "config.json cannot be read"),
        ("config.json", b'{"model_type": ', "not usable JSON"),
        ("config.json", b"[" * 100_000, "not usable JSON"),
        ("config.json", b"[]", "JSON object"),
        ("model.safetensors", None, "neither model.safetensors nor pytorch_model.bin"),
        ("model.safetensors", b"the start of a download", "cannot be read.*Download"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_missing_or_damaged_file_is_named(edited, file, content, message):
    folder = edited("llama")
    (folder / file).unlink()
    if content:
        (folder / file).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        generate(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_loads(checkpoint, edited, encoding):
    config = edited("llama") / "config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode(encoding))
    assert_greedy_match(checkpoint("llama")[1], generate(config.parent))


def test_dummy_weights_need_only_a_config_and_repeat(edited):
    folder = edited("gemma4")
    (folder / "model.safetensors").unlink()
    first, second = (generate(folder, load_format="dummy")[0].outputs[0] for _ in range(2))
    assert first == second
    assert -30 < first.cumulative_logprob < 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 513}, "at most 512 tokens"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"tensor_parallel_size": 0}, "from 1 to 64"),
        ({"gpu_memory_utilization": float("nan")}, "above 0"),
        ({"gpu_memory_utilization": 1e-9}, "no memory for a KV cache"),
        ({"gpu_memory_utilization": 0.5, "num_kv_blocks": 8}, "only one"),
        ({"quantization": "awq"}, "quantization cannot be 'awq'"),
        ({"revision": 3}, "revision must be a string, not 3"),
        ({"hf_overrides": "{}"}, "hf_overrides must be a dictionary"),
        ({"colour": "red"}, "no option colour. Its options are model, tensor_parallel_size"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused(checkpoint, options, message):
    with pytest.raises(ConfigError, match=message):
        generate(checkpoint("llama")[0], **options)


def test_more_ranks_than_heads_are_refused_before_any_starts(checkpoint, monkeypatch):
    monkeypatch.delattr("engine.executor.launch.start")
    with pytest.raises(ConfigError, match=r"is 64, but the model has \d+ attention heads"):
        generate(checkpoint("llama")[0], tensor_parallel_size=64)


@pytest.mark.parametrize("name", ["./typo", "~no-such-user/model", "./" + "long" * 100], ids=lambda name: name[:20])
def test_a_folder_that_is_missing_is_not_looked_for_on_the_hub(name):
    with pytest.raises(ModelError, match=re.escape(f"{name} is not a folder. Give")):
        generate(name)


def test_a_folder_without_a_tokenizer_names_the_way_round(checkpoint):
    with pytest.raises(ModelError, match=r"no tokenizer.*skip_tokenizer_init"):
        generate(checkpoint("llama")[0], skip_tokenizer_init=False)


STUB = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin", "model.safetensors.index.json"])
def test_a_git_lfs_stub_is_called_one(edited, file):
    folder = edited("llama")
    (folder / "model.safetensors").unlink()
    (folder / file).write_text(STUB)
    with pytest.raises(ModelError, match=f"{file} is only a git-lfs stub.*git lfs pull"):
        generate(folder)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "model.safetensors"])
def test_a_snapshot_copied_without_its_blobs_names_the_link(edited, file):
    folder = edited("llama")
    (folder / file).unlink()
    (folder / file).symlink_to("../../blobs/0a1b")
    with pytest.raises(ModelError, match=f"{file} links to ../../blobs/0a1b, which is missing"):
        generate(folder)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["adapter_config.json", "adapter_model.safetensors"], "adapter_config.json names no base model"),
        (["config.json", "adapter_model.safetensors"], "format for adapters"),
        (["tiny.Q4_0.gguf"], "tiny.Q4_0.gguf is in GGUF"),
        (["config.json", "model.onnx"], "model.onnx is in ONNX"),
        (["params.json", "consolidated.00.pth"], "Meta's or Mistral's own format"),
        (["model_index.json", "unet/config.json"], "diffusers"),
        (["checkpoint-500/config.json"], "its subfolder checkpoint-500 has"),
        (["refs/main", "snapshots/0a1b/config.json"], "its subfolder snapshots/0a1b has"),
        (["config.json", "model-00001-of-00002.safetensors"], "not the shards' index.json"),
        (["config.json", "model.fp16.safetensors"], "If model.fp16.safetensors holds the weights, rename it"),
    ],
    ids=str,
)
def test_a_folder_of_the_wrong_kind_is_named_as_typed_with_its_kind(checkpoint, tmp_path, monkeypatch, files, message):
    for path in (tmp_path / "tuned" / name for name in files):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((checkpoint("llama")[0] / "config.json").read_bytes())
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(ModelError, match=f"~/tuned/.*{message}"):
        generate("~/tuned/")
