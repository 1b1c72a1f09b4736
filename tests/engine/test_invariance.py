"""With batch_invariant, a request has the same bits in any schedule."""

import copy
import random

import pytest
from invariance import Trial, draw_jobs
from quantised_models import CONFIGS, save_quantised
from tiny_adapters import save_adapter
from tiny_models import FAMILIES, GPT_OSS, save_checkpoint

from engine import LLM
from engine.errors import ConfigError
from engine.native import ops

slow = pytest.mark.slow
# Sizes that the tensor cores' kernels take, which the other tiny models mostly miss.
EVEN = {"hidden_size": 192, "intermediate_size": 448, "initializer_range": 0.08}
QUICK = ("gpt2", "gemma4", "qwen3-next")


def check(folder, device, seeds, *, longest=150, adapters=(None,), **options):
    trial = Trial(folder, draw_jobs(random.Random(seeds[0]), longest, adapters), device=device, **options)
    return [trial.check(seed) for seed in seeds]


def even(family, folder, **changes):
    config = copy.deepcopy(FAMILIES[family])
    config.update(EVEN | changes)
    return save_checkpoint(config, folder)


def test_the_schedules_reach_preemption_and_the_prefix_cache(checkpoint, device):
    counters = check(checkpoint("llama")[0], device, range(4))
    assert any(each.preemptions for each in counters)
    assert any(each.cached_prompt_tokens for each in counters)


@pytest.mark.parametrize("family", [pytest.param(name, marks=() if name in QUICK else slow) for name in FAMILIES])
def test_every_family(checkpoint, device, family):
    for dtype in ("float32", "bfloat16"):
        check(checkpoint(family)[0], device, [f"{family} {dtype}"], dtype=dtype)


@slow
def test_sinks_and_experts_with_biases(tmp_path, device):
    save_checkpoint(GPT_OSS, tmp_path)
    for dtype in ("float32", "bfloat16"):
        check(tmp_path, device, [dtype], dtype=dtype)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mistral", {"quantization": "int8"}),
        pytest.param("llama", {"dtype": "float16"}, marks=slow),
        pytest.param("llama", {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}, marks=slow),
        pytest.param("mistral", {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}, marks=slow),
        pytest.param("mistral", {"dtype": "bfloat16"}, marks=slow),
        pytest.param("mixtral", {"dtype": "bfloat16"}, marks=slow),
        pytest.param("mixtral", {"quantization": "int4"}, marks=slow),
        pytest.param("qwen3", {"dtype": "bfloat16", "quantization": "fp8"}, marks=slow),
        pytest.param("qwen3", {"dtype": "float32", "quantization": "int4"}, marks=slow),
    ],
    ids=str,
)
def test_number_types_and_weight_formats(tmp_path, device, family, options):
    even(family, tmp_path, head_dim=64)
    check(tmp_path, device, [f"{family} {options}"], longest=150 if device == "cpu" else 480, **options)


@slow
@pytest.mark.parametrize("case", ["ct mixed", "gptq act-order", "fp8 block", "ct fp8 channel", "awq"])
def test_quantised_checkpoints(tmp_path, device, case):
    save_quantised(CONFIGS["even"], case, tmp_path)
    check(tmp_path, device, [case], dtype="bfloat16")


@slow
def test_long_prompts(tmp_path, device):
    even("qwen3", tmp_path, head_dim=128, max_position_embeddings=8192)
    check(tmp_path, device, range(3), longest=700 if device == "cpu" else 5200, dtype="bfloat16")


@slow
@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_adapters(tmp_path, device, options):
    model = even("qwen3", tmp_path, intermediate_size=2112)
    adapters = [None, *(save_adapter(model, tmp_path / str(seed), seed)[0] for seed in range(2))]
    check(tmp_path, device, range(2), adapters=adapters, enable_lora=True, max_loras=2, **options)


@slow
@pytest.mark.parametrize(("family", "ranks"), [("mixtral", 2), ("llama", 3)])
def test_several_ranks(checkpoint, device, family, ranks, monkeypatch):
    monkeypatch.setenv("ENGINE_SHARE_GPU", "1")
    check(checkpoint(family)[0], device, [ranks], tensor_parallel_size=ranks)


def test_a_failure_names_the_first_operator_that_differs(checkpoint, monkeypatch):
    rms_norm = ops.rms_norm

    def by_rows(x, weight, eps, **options):
        return rms_norm(x, weight, eps * (1 + len(x) % 7), **options)

    monkeypatch.setattr(ops, "rms_norm", by_rows)
    with pytest.raises(AssertionError, match="first operator that differs is pinion::rms_norm"):
        check(checkpoint("qwen3")[0], "cpu", [0], longest=40)


def test_it_is_the_default_on_the_cpu_alone(checkpoint, load, device):
    assert load(checkpoint("llama")[0]).limits.batch_invariant == (device == "cpu")


def test_deepseek_refuses_it_by_name_from_its_config_alone(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v41"}')
    with pytest.raises(ConfigError, match="The deepseek_v41 model cannot keep batch_invariant: its indexer"):
        LLM(tmp_path, device="cpu", batch_invariant=True)


def test_what_cannot_keep_it_refuses_by_name_and_runs_by_default(checkpoint):
    options = {"model_impl": "transformers", "device": "cpu", "skip_tokenizer_init": True, "num_kv_blocks": 8}
    with pytest.raises(ConfigError, match=r"The llama model cannot keep batch_invariant: .*transformers' modules"):
        LLM(checkpoint("llama")[0], batch_invariant=True, **options)
    LLM(checkpoint("llama")[0], **options).close()
    with pytest.raises(ConfigError, match="The xformers backend cannot keep batch_invariant"):
        LLM(checkpoint("llama")[0], batch_invariant=True, attention_backend="xformers")
