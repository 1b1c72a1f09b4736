"""Whatever a checkpoint stores is used, changes nothing, or is refused."""

import copy

import pytest
import torch
import transformers
from oracle import GREEDY, assert_greedy_match, prompt
from safetensors.torch import load_file, save_file
from tiny_models import FAMILIES, build_model

from engine import SamplingParams
from engine.checkpoints import tensors as checkpoint_module
from engine.errors import ConfigError, ModelError
from engine.models.settings import read_settings


def assert_matches_transformers(llm, folder):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    assert_greedy_match(oracle, llm.generate(prompt(30), SamplingParams(**GREEDY, max_tokens=2)))


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("family", "stored"),
    [
        pytest.param(family, stored, marks=() if stored == "only the head" or family == "llama" else pytest.mark.slow)
        for family in FAMILIES
        for stored in ("a trained head", "two copies", "only the head")
    ],
)
def test_a_tied_pair_loads_as_in_transformers(checkpoint, edited, load, warned, monkeypatch, family, stored):
    monkeypatch.setattr(checkpoint_module, "_LEAST_WINDOW_BYTES", 1)
    folder, model = edited(family, tie_word_embeddings=True), checkpoint(family)[1]
    tensors, table = load_file(folder / "model.safetensors"), model.get_input_embeddings().weight
    tensors["lm_head.weight"] = table.detach().clone()
    if stored == "a trained head":
        tensors["lm_head.weight"][-1] += 0.5  # As when one added token was trained.
    if stored == "only the head":
        del tensors[next(name for name, weight in model.named_parameters() if weight is table)]
    save_file(tensors, folder / "model.safetensors")
    llm = load(folder)
    assert_matches_transformers(llm, folder)
    loaded = llm._engine.executor.runner.model
    assert (loaded.head is loaded._tokens) == (stored != "a trained head")
    assert ["tie_word_embeddings" in message for message in warned()] == [True] * (stored == "a trained head")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_is_not_causal_is_refused(edited, load, family):
    with pytest.raises(ModelError, match="sets is_causal to False, and only causal"):
        load(edited(family, is_causal=False))


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("llama", {"num_hidden_layers": 1}, "unused: model.layers.1, model.layers.2."),
        ("gpt2", {"n_layer": 2}, "unused: transformer.h.2."),
        ("gemma3", {"attn_logit_softcapping": 1.0}, "attn_logit_softcapping, which is not applied"),
        ("llama", {"sliding_window": 8}, "sliding_window, which is not applied"),
        ("opt", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_parameters, which is not applied"),
    ],
    ids=str,
)
def test_what_is_left_unused_gets_one_warning_that_names_it(edited, load, warned, family, change, named):
    folder = edited(family, **change)
    assert_matches_transformers(load(folder), folder)
    (message,) = warned()
    assert named in message


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("llama", ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.mlp.up_proj._extra_state"]),
        ("gpt2", ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"]),
        ("gemma4", [f"model.layers.6.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")]),
    ],
    ids=["llama", "gpt2", "gemma4"],
)
def test_tensors_that_change_nothing_get_no_warning(edited, load, warned, family, names):
    folder = add_tensors(edited(family), {name: torch.ones(8) for name in names})
    assert_matches_transformers(load(folder), folder)
    assert warned() == []


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3", "gemma4-12b"])
def test_another_familys_settings_change_nothing(edited, load, family):
    folder = edited(family, mlp_bias=True, hidden_size_per_layer_input=8)
    assert_matches_transformers(load(folder), folder)


def test_a_table_of_layer_inputs_may_be_longer_than_the_vocabulary(load, tmp_path):
    config = copy.deepcopy(FAMILIES["gemma4"])
    config.vocab_size_per_layer_input += 5
    build_model(config).save_pretrained(tmp_path)
    assert_matches_transformers(load(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}, "no entry for the sliding_attention layers"),
        ({"per_layer_config": {"2": {"head_dim": 32}}}, "layer 6 share KV, but no earlier full_attention layer"),
    ],
    ids=["one RoPE for all layers", "shared KV of another shape"],
)
def test_gemma4_layers_that_cannot_run_are_refused(edited, load, change, message):
    with pytest.raises(ModelError, match=message):
        load(edited("gemma4", **change))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3", "lm_head.bias"),
        ("qwen3", "model.layers.0.self_attn.o_proj.bias"),
        ("qwen3", "model.norm.bias"),
        ("llama", "model.layers.1.self_attn.q_norm.weight"),
        ("llama", "model.layers.2.self_attn.sinks"),
        ("llama", "model.embed_norm.weight"),
        ("mixtral", "model.layers.0.block_sparse_moe.shared_experts.0.weight"),
    ],
)
def test_a_tensor_that_the_model_would_leave_out_is_refused(edited, load, family, name):
    with pytest.raises(ModelError, match=rf"hold {name[:7]}.*no place in the model"):
        load(add_tensors(edited(family), {name: torch.ones(8)}))


def test_a_bias_of_zeros_changes_nothing(edited, load, warned):
    load(add_tensors(edited("qwen3"), {"model.layers.0.self_attn.o_proj.bias": torch.zeros(96)}))
    assert warned() == []


@pytest.mark.parametrize(
    ("auto_map", "refused"),
    [
        ({"AutoModelForCausalLM": "own.Sharper"}, True),
        ({"AutoModelForCausalLM": "modeling_llama.MyLlamaForCausalLM"}, True),
        ({"AutoModelForCausalLM": "own.MistralForCausalLM"}, True),
        ({"AutoModel": "own.Model"}, True),
        ({"AutoConfig": "own.WiderConfig"}, True),
        ({"AutoConfig": "own.LlamaConfig", "AutoModelForCausalLM": "other/repo--own.LlamaForCausalLM"}, False),
        ({"AutoModelForSequenceClassification": "own.Judge"}, False),
    ],
    ids=str,
)
def test_an_auto_map_may_name_only_the_built_in_classes(edited, warned, auto_map, refused):
    folder = edited("llama", auto_map=auto_map)
    if refused:
        with pytest.raises(ModelError, match=r"auto_map names .*never run.*hf_overrides"):
            read_settings(folder)
    assert (
        read_settings(folder, warn=True, overrides={"auto_map": None} if refused else None).text.model_type == "llama"
    )
    assert warned() == []


@pytest.mark.parametrize("family", ["gemma2", "gemma3"])
def test_a_family_that_overflows_float16_never_runs_in_it(edited, load, family):
    folder = edited(family, dtype="float16")
    assert read_settings(folder).dtype("auto", "cuda") == torch.bfloat16
    with pytest.raises(ConfigError, match=r"float16.*overflow\. Use bfloat16"):
        load(folder, dtype="float16")


def test_the_prefix_of_a_wrapper_is_named(edited, load):
    folder = edited("llama")
    tensors = load_file(folder / "model.safetensors")
    save_file({f"module.{name}": tensor for name, tensor in tensors.items()}, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"have module\.model\.embed_tokens\.weight.*inside the wrapper"):
        load(folder)


def test_an_adapter_among_the_weights_is_refused(edited, load):
    name = "model.layers.0.self_attn.q_proj.lora_A.default.weight"
    with pytest.raises(ModelError, match=f"adapter .{name}.*merge_and_unload"):
        load(add_tensors(edited("llama"), {name: torch.ones(2, 96)}))
