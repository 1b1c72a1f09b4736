"""Models that run through transformers' own modules, against transformers itself."""

import functools
import logging
import re
from pathlib import Path

import pytest
import torch
import transformers
from any_model import save_any, tiny_config
from oracle import GREEDY, OPTIONS, assert_greedy_match, mixed_batch, prompt, rounding_error, worst_error
from quantised_models import CASES as SCHEMES
from safetensors.torch import load_file, save_file
from tiny_adapters import save_adapter
from torchrun_job import run_on_two_ranks
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.olmo2 import modeling_olmo2

from engine import LLM, SamplingParams
from engine.errors import ConfigError, ModelError
from engine.layers.formats.rounding import round_weights
from engine.models.settings import read_settings
from engine.native import ops

DOCS = Path(__file__).parents[3] / "docs/models.md"
TOLERANCE = 5e-4
SCORED = SamplingParams(**GREEDY, max_tokens=4, prompt_logprobs=1)
_LONG = {"rope_type": "longrope", "rope_theta": 1e3, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
_UNEVEN = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3}
# Each has something that the others lack.
CASES = {
    "norms across heads, windows": ("olmo3", _UNEVEN),
    "latent attention, experts": ("deepseek_v3", {}),
    "chunks": ("llama4_text", {"num_experts_per_tok": 2}),
    "chunks of whole blocks": ("llama4_text", {"attention_chunk_size": 32}),
    "sinks, experts with biases": ("gpt_oss", {"swiglu_limit": 1.0}),
    "joined projections, longrope": ("phi3", {"rope_parameters": _LONG, "original_max_position_embeddings": 128}),
    "biases, a head with one": ("phi", {}),
    "a vision tower": ("mistral3", {}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A case or a model type -> (folder, transformers model)."""

    @functools.cache
    def make(case):
        kind, changes = CASES.get(case, (case, {}))
        folder = tmp_path_factory.mktemp(kind)
        return folder, save_any(tiny_config(kind, **changes), folder)

    return make


@pytest.mark.parametrize("case", CASES)
def test_a_model_matches_transformers_and_on_a_gpu_runs_in_graphs(saved, load, device, warned, case):
    folder, model = saved(case)
    llm = load(folder, model_impl="transformers")
    assert_greedy_match(model, llm.generate(*mixed_batch()), TOLERANCE)
    (again,) = llm.generate(prompt(70), SamplingParams(**GREEDY, max_tokens=3))
    assert again.num_cached_tokens == 64
    assert_greedy_match(model, [again], TOLERANCE)
    assert bool(llm._engine.executor.runner._backend._recordings) == (device == "cuda")
    assert warned() == []


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "cases",
    [
        [*CASES, "gpt_neox", "qwen2_moe", "gpt_bigcode", "granitemoe_swa"],
        pytest.param(
            ["ergo"], marks=pytest.mark.skipif("ergo" not in transformers.CONFIG_MAPPING, reason="a newer type")
        ),
    ],
    ids=["usual", "experts with a norm and no gate"],
)
def test_two_ranks_match_transformers(saved, device, tmp_path, cases):
    results = run_on_two_ranks(device, [saved(case)[0] for case in cases], tmp_path)[0]
    for folder, model in map(saved, cases):
        assert_greedy_match(model, results[folder][0], TOLERANCE)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_option_forces_the_route_and_the_log_names_it(checkpoint, load, caplog, family):
    folder, model = checkpoint(family)
    with caplog.at_level(logging.INFO, "engine"):
        load(folder)
        assert "runs through the engine's own layers" in caplog.text
        assert_greedy_match(model, load(folder, model_impl="transformers").generate(prompt(70), SCORED))
        assert "runs through transformers' modules" in caplog.text


def test_a_draft_costs_as_much_among_experts_as_on_the_native_route(checkpoint, load):
    folder = checkpoint("mixtral")[0]
    native, routed = (load(folder, model_impl=route).limits for route in ("auto", "transformers"))
    assert routed.costs.row / routed.step_bytes == pytest.approx(native.costs.row / native.step_bytes)


def test_sixteen_bits_lose_no_more_than_in_transformers(saved, load):
    folder, model = saved("norms across heads, windows")
    results = load(folder, dtype="bfloat16").generate(*mixed_batch())
    assert TOLERANCE < worst_error(model, results) < 2 * rounding_error(model, results, torch.bfloat16)


@pytest.mark.parametrize("case", ["joined projections, longrope", "a vision tower"])
def test_an_adapter_matches_peft_beside_the_base(saved, load, tmp_path, case):
    folder, model = saved(case)
    request, adapted = save_adapter(model, tmp_path, target_modules=r".*(_proj|embed_tokens|lm_head)")
    results = load(folder, enable_lora=True).generate([prompt(30)] * 2, SCORED, lora_request=[request, None])
    assert_greedy_match(adapted, results[:1], TOLERANCE)
    assert_greedy_match(model, results[1:], TOLERANCE)


@pytest.mark.slow
def test_two_ranks_take_an_adapter_on_rounded_weights_as_one_does(saved, load, tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_SHARE_GPU", "1")
    folder, model = saved("norms across heads, windows")
    request, _ = save_adapter(model, tmp_path)
    llms = (load(folder, enable_lora=True, quantization="fp8", tensor_parallel_size=ranks) for ranks in (1, 2))
    one, two = (llm.generate(prompt(30), SCORED, lora_request=request)[0].outputs[0] for llm in llms)
    assert two.cumulative_logprob == pytest.approx(one.cumulative_logprob, abs=TOLERANCE)


@pytest.mark.parametrize(("kind", "inputs_first"), [("olmoe", False), ("llama4_text", True)])
def test_weights_are_rounded_as_they_load(load, tmp_path, kind, inputs_first):
    model = save_any(tiny_config(kind, intermediate_size=32), tmp_path)
    for name, weight in model.model.layers.named_parameters():
        if "proj" in name:
            rows = weight.data.mT if inputs_first and weight.ndim == 3 else weight.data
            rows.copy_(round_weights(rows.flatten(0, -2), "fp8").dense().view(rows.shape))
    assert_greedy_match(model, load(tmp_path, quantization="fp8").generate(prompt(30), SCORED), TOLERANCE)


@pytest.mark.parametrize(
    "scheme", [pytest.param(name, marks=() if name == "awq" else pytest.mark.slow) for name in SCHEMES]
)
def test_a_quantised_checkpoint_matches_the_weights_that_it_stands_for(quantised, load, scheme):
    folder, model = quantised(scheme)
    assert_greedy_match(model, load(folder, model_impl="transformers").generate(prompt(30), SCORED), TOLERANCE)


def test_experts_that_stay_with_torch_run_without_graphs_and_refuse_rounding(saved, load, device, caplog):
    folder, model = saved("dbrx")
    with caplog.at_level(logging.INFO, "engine"):
        assert_greedy_match(model, load(folder).generate(prompt(30), SCORED), TOLERANCE)
    assert ("without CUDA graphs" in caplog.text) == (device == "cuda")
    with pytest.raises(ConfigError, match=r"quantization cannot apply to .*experts"):
        load(folder, quantization="int8")


def test_dummy_weights_need_only_a_config(load, tmp_path):
    tiny_config("glm4_moe").save_pretrained(tmp_path)
    (result,) = load(tmp_path, load_format="dummy").generate(prompt(20), SCORED)
    assert -30 < result.outputs[0].cumulative_logprob < 0


def test_the_context_ends_where_rope_would_switch(saved):
    settings = read_settings(saved("joined projections, longrope")[0])
    assert settings.context_length(None) == 128
    with pytest.raises(ConfigError, match="at most 128 tokens"):
        settings.context_length(129)


def mixing_tokens(forward):
    return lambda self, x: forward(self, x + 0.1 * x.roll(1, 1))


def with_sharper_scores(eager):
    return lambda *arguments, scaling, **options: eager(*arguments, scaling=1.2 * scaling, **options)


def wrong_in_decodes(attend):
    return lambda *arguments, **options: attend(*arguments, **options | {"window": 8 * options["num_decodes"]})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (modeling_olmo2.Olmo2MLP, "forward", mixing_tokens),
        (modeling_olmo2, "eager_attention_forward", with_sharper_scores),
        (ops, "paged_attention", wrong_in_decodes),
    ],
    ids=["a module that mixes tokens", "attention of another kind", "a fault in decodes alone"],
)
def test_a_route_that_differs_from_the_models_own_pass_is_refused(saved, load, monkeypatch, dtype, owner, name, fault):
    folder, _ = saved("olmo2")
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    with pytest.raises(ModelError, match="does not agree with its own forward pass"):
        load(folder, dtype=dtype)


def test_an_mlp_that_only_looks_like_the_usual_one_keeps_its_own_code(saved, load, monkeypatch):
    def clamped(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-1, 1))

    folder, model = saved("olmo2")
    monkeypatch.setattr(modeling_olmo2.Olmo2MLP, "forward", clamped)
    assert_greedy_match(model, load(folder).generate(prompt(20), SCORED), TOLERANCE)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("mamba", "recurrent or convolution layers"),
        ("lfm2", "recurrent or convolution layers"),
        ("bloom", "goes around transformers' attention interface"),
        ("vit", "not a causal language model"),
    ],
)
def test_what_cannot_run_is_refused_from_its_config_alone(tmp_path, kind, reason):
    tiny_config(kind).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=f"This {kind} model cannot run.*{reason}"):
        read_settings(tmp_path)


def test_a_tensor_that_is_missing_or_left_over_is_refused(saved, load, tmp_path):
    folder, _ = saved("olmo2")
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.1.self_attn.q_norm"
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    save_file(tensors | {f"{name}.bias": torch.ones(64)}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=f"hold {name}.bias"):
        load(tmp_path)
    save_file({key: each for key, each in tensors.items() if name not in key}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=f"lack {name}.weight"):
        load(tmp_path)


def try_type(kind, folder):
    """Whether it runs. It fails if that gives a wrong result, or if a refusal is no ModelError."""
    try:
        config = tiny_config(kind)
    except Exception:  # A few take no tiny sizes. They must be refused as they come.
        config = transformers.CONFIG_MAPPING[kind]()
    config.save_pretrained(folder)
    options = OPTIONS | {"device": "cpu", "num_kv_blocks": 128, "model_impl": "transformers"}
    try:
        read_settings(folder, model_impl="transformers")
        if kind.endswith("_assistant"):  # They draft for another model, and transformers cannot run them alone.
            LLM(folder, load_format="dummy", **options)
        model = save_any(config, folder)
        with LLM(folder, **options) as llm:
            results = llm.generate([prompt(70), prompt(17)], SCORED)
    except ModelError:
        return False
    assert_greedy_match(model, results, TOLERANCE)
    return True


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_every_causal_type_is_right_or_refused_as_the_docs_say(tmp_path, kind):
    runs = try_type(kind, tmp_path)
    row = re.search(r"^\| Run, as of transformers (\S+) \|(.*)", DOCS.read_text(), re.MULTILINE)
    if transformers.__version__.startswith(f"{row[1]}."):
        assert runs == (kind in re.findall(r"[\w-]+", row[2])), "Bring the table in docs/models.md up to date."
