"""The claims of docs/from-vllm.md about Python."""

import argparse
import dataclasses
import json
import re
import shutil
from pathlib import Path

import pytest
from oracle import OPTIONS, prompt

from engine import LLM, EngineArgs, RequestError, SamplingParams, TextPrompt, TokensPrompt
from engine.cli import main
from engine.common.vllm_options import ENGINE_OPTIONS, SERVER_OPTIONS
from engine.errors import ConfigError
from engine.models.settings import read_settings

GREEDY = SamplingParams(temperature=0, max_tokens=6)


def tokens(llm, given, params=GREEDY, **options):
    return llm.generate(given, params, **options)[0].outputs[0].token_ids


def test_the_page_lists_exactly_the_settled_options():
    section = (Path(__file__).parents[2] / "docs/from-vllm.md").read_text().split("## Accepted")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*) \| (.*) \|$", section, re.MULTILINE)
    listed = {name: re.findall(r"`(\w+)`", values) for names, values in rows for name in re.findall(r"`(\w+)`", names)}
    assert listed == {name: list(map(str, values)) for name, values in (ENGINE_OPTIONS | SERVER_OPTIONS).items()}


@pytest.mark.parametrize(("name", "values"), ENGINE_OPTIONS.items(), ids=ENGINE_OPTIONS)
def test_a_settled_option_takes_its_values_and_refuses_others_by_name(name, values):
    for value in (None, *values):
        assert EngineArgs("m", **{name: value}) == EngineArgs("m")
    with pytest.raises(ConfigError, match=f"{name} cannot be 'other'"):
        LLM("m", **{name: "other"})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--block_size=32"], "--block-size cannot be 32"),
        (["--no-enable-chunked-prefill"], "--enable-chunked-prefill cannot be False"),
        (["-pp", "2"], "--pipeline-parallel-size cannot be 2"),
        (["--response-role", "bot"], "--response-role cannot be 'bot'"),
        (["--allow-credentials"], "need --allowed-origins"),
        (["--generation-config", "/nowhere"], "folder with a generation_config.json"),
        (["--config", "/nowhere.yaml"], "No such file"),
    ],
    ids=lambda value: value[0],
)
def test_a_flag_that_asks_for_something_else_is_refused_by_name(flags, words, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["serve", "--model", "m", *flags]) == 2
    assert words in capsys.readouterr().err


def test_a_script_with_engine_args_runs(checkpoint):
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    flags = ["--model", str(checkpoint("llama")[0]), "--max-model-len", "0.1k", "--trust-remote-code", "--device=cpu"]
    args = dataclasses.replace(EngineArgs.from_cli_args(parser.parse_args(flags)), skip_tokenizer_init=True)
    with LLM(**dataclasses.asdict(args)) as first, LLM.from_engine_args(args) as second:
        assert first.limits.max_model_len == 100
        assert tokens(first, TokensPrompt(prompt_token_ids=[5, 6])) == tokens(second, [[5, 6]])


def test_trust_remote_code_runs_no_code(edited, load):
    folder = edited("llama", auto_map={"AutoConfig": "own.LlamaConfig", "AutoModelForCausalLM": "own.LlamaForCausalLM"})
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    assert tokens(load(folder, trust_remote_code=True), prompt(3))
    assert not (folder / "ran").exists()


def test_hf_overrides_act_as_an_edited_config_does(checkpoint, edited, load):
    changes, folder = {"rms_norm_eps": 0.5, "max_position_embeddings": 99}, checkpoint("llama")[0]
    llm = load(folder, hf_overrides=changes)
    assert llm.limits.max_model_len == 99
    assert (
        tokens(llm, prompt(9)) == tokens(load(edited("llama", **changes)), prompt(9)) != tokens(load(folder), prompt(9))
    )
    with pytest.raises(ConfigError, match="rms_norm_epz"):
        load(folder, hf_overrides={"rms_norm_epz": 1})


@pytest.mark.parametrize("name", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "stored",
    [
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 77.0}},
        {"rope_parameters": ..., "rope_scaling": {"rope_type": "linear", "factor": 2.0}, "rope_theta": 77.0},
    ],
)
def test_rope_is_overridden_in_either_spelling(edited, stored, name):
    rope = read_settings(
        edited("llama", **stored), overrides={name: {"rope_type": "yarn", "factor": 4.0}}
    ).text.rope_parameters
    assert (rope["rope_type"], rope["factor"], rope["rope_theta"]) == ("yarn", 4, 77)


def test_the_generation_config_can_be_replaced_or_left_out(checkpoint, load, tmp_path):
    folder = shutil.copytree(checkpoint("llama")[0], tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 7}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 9}))
    models = [load(folder, generation_config=source) for source in ("auto", "vllm", tmp_path)]
    assert [llm.get_default_sampling_params().top_k for llm in models] == [7, 0, 9]


def test_another_tokenizer_and_the_options_of_tokenising(checkpoint, tiny_model, load):
    llm = load(checkpoint("llama")[0], tokenizer=tiny_model, skip_tokenizer_init=False)

    def prompt_ids(params=GREEDY, **options):
        return llm.generate(TextPrompt(prompt="abcd"), params, tokenization_kwargs=options)[0].prompt_token_ids

    assert (whole := prompt_ids()) == llm.get_tokenizer().encode("abcd")
    assert prompt_ids(add_special_tokens=False) == whole[1:]
    assert prompt_ids(truncate_prompt_tokens=2) == prompt_ids(SamplingParams(truncate_prompt_tokens=2)) == whole[-2:]
    (result,) = llm.generate("a" * 600, SamplingParams(truncate_prompt_tokens=-1, max_tokens=2))
    assert len(result.prompt_token_ids) == 510
    with pytest.raises(RequestError, match="no room for a prompt"):
        llm.generate("abcd", SamplingParams(truncate_prompt_tokens=-1, max_tokens=512))


def test_only_prompts_with_the_same_salt_share_the_cache(checkpoint, load):
    llm = load(checkpoint("llama")[0])
    salts = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "a"}, {}]
    assert [llm.generate(prompt(40) | salt, GREEDY)[0].num_cached_tokens for salt in salts] == [0, 0, 0, 32, 32]
    with pytest.raises(RequestError, match="cache_salt"):
        llm.generate(prompt(4) | {"cache_salt": ""})


def test_download_dir_and_hf_token_reach_the_hubs_client(checkpoint, monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, **options: (calls.append(options), checkpoint("llama")[0])[1]
    )
    with LLM("org/model", download_dir=tmp_path, hf_token="secret", device="cpu", **OPTIONS) as llm:
        assert "secret" not in repr(llm.config)
    assert {(call["cache_dir"], call["token"]) for call in calls} == {(str(tmp_path), "secret")}
