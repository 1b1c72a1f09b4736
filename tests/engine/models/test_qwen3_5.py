"""What is particular to models with recurrent states. The families' other tests cover them too."""

import pytest
import torch
import transformers
from oracle import GREEDY, TOLERANCE, assert_greedy_match, mixed_batch, prompt, worst_error
from safetensors.torch import load_file, save_file
from tiny_models import DELTA_NET, SHARED_EXPERT

from engine import SamplingParams
from engine.errors import ModelError

SHORT = SamplingParams(**GREEDY, max_tokens=6)
FAMILIES = ["qwen3.5", "qwen3-next"]


def ids(*parts):
    return {"prompt_token_ids": [token for part in parts for token in part]}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_next_turn_starts_from_a_snapshot_near_the_last_prompts_end(checkpoint, load, family):
    folder, model = checkpoint(family)
    llm, first = load(folder), prompt(150)["prompt_token_ids"]
    llm.generate(ids(first), SHORT)
    # As when the template drops an opening <think> from the history.
    (result,) = llm.generate(ids(first[:-3], prompt(40)["prompt_token_ids"]), SHORT)
    assert result.num_cached_tokens == 128
    assert_greedy_match(model, [result])


def test_a_prefix_that_two_prompts_shared_is_kept_for_the_third(checkpoint, load):
    folder, model = checkpoint("qwen3.5")
    llm, system = load(folder), prompt(70)["prompt_token_ids"]
    results = [llm.generate(ids(system, prompt(50, seed)["prompt_token_ids"]), SHORT)[0] for seed in range(3)]
    assert [result.num_cached_tokens for result in results] == [0, 0, 64]
    assert_greedy_match(model, results)


def test_prompts_that_arrive_together_share_their_prefix(checkpoint, load):
    folder, model = checkpoint("qwen3.5")
    llm, system = load(folder, max_num_batched_tokens=512), prompt(70)["prompt_token_ids"]
    results = llm.generate([ids(system, prompt(50, seed)["prompt_token_ids"]) for seed in range(3)], SHORT)
    assert [result.num_cached_tokens for result in results] == [0, 64, 64]
    assert_greedy_match(model, results)


@pytest.mark.parametrize("blocks", [256, 9])
def test_forks_and_preempted_sequences_keep_their_own_states(checkpoint, load, blocks):
    folder, model = checkpoint("qwen3.5")
    llm = load(folder, num_kv_blocks=blocks)
    params = SamplingParams(n=3, seed=1, max_tokens=30, logprobs=1, ignore_eos=True)
    results = llm.generate([prompt(37), prompt(48)], params)
    assert len({tuple(output.token_ids) for result in results for output in result.outputs}) == 6
    assert worst_error(model, results) < TOLERANCE
    assert (llm.get_counters().preemptions > 0) == (blocks == 9)


def test_states_get_their_share_of_measured_memory(checkpoint, load):
    llm = load(checkpoint("qwen3.5")[0], num_kv_blocks=None)
    assert llm.limits.num_states > llm.limits.max_num_seqs
    assert_greedy_match(checkpoint("qwen3.5")[1], llm.generate(prompt(40), SHORT))


def test_experts_load_from_beside_a_vision_tower_and_a_draft_head(load, warned, tmp_path):
    text = {name: value for name, value in (DELTA_NET | SHARED_EXPERT).items() if name != "intermediate_size"}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 96}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"mtp.fc.weight": torch.ones(96, 192)}, file)
    assert_greedy_match(model, load(tmp_path).generate(*mixed_batch()))
    assert warned() == []


@pytest.mark.parametrize(
    "change",
    [
        {"linear_key_head_dim": 256},
        {"linear_conv_kernel_dim": 5},
        {"linear_num_value_heads": 4},
        {"hidden_act": "gelu"},
    ],
    ids=str,
)
def test_what_the_kernels_cannot_take_is_refused_by_name(edited, load, change):
    with pytest.raises(ModelError, match=f"{next(iter(change))} must be"):
        load(edited("qwen3.5", **change))
