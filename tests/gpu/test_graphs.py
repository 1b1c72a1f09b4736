import copy

import pytest
import torch
from oracle import GREEDY, OPTIONS, assert_greedy_match, mixed_batch, prompt
from tiny_models import FAMILIES, save_checkpoint

from engine import LLM, SamplingParams
from engine.errors import ConfigError
from engine.layers.mlp import MLP

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_graphs_replace_every_small_step_and_change_no_result(tmp_path, monkeypatch, enforce_eager):
    model = save_checkpoint(FAMILIES["gemma2"], tmp_path)
    prompts, _ = mixed_batch()
    with LLM(tmp_path, device="cuda", enforce_eager=enforce_eager, **OPTIONS) as llm:
        calls, call = [], MLP.__call__
        monkeypatch.setattr(MLP, "__call__", lambda *arguments: calls.append(1) or call(*arguments))
        assert_greedy_match(model, llm.generate(prompts, SamplingParams(**GREEDY)))
        assert bool(calls) == enforce_eager


def test_the_default_fraction_holds_through_the_heaviest_steps_and_is_given_back(tmp_path):
    config = copy.deepcopy(FAMILIES["llama"])
    config.update({"vocab_size": 128_256, "max_position_embeddings": 131_072, "num_hidden_layers": 8, "head_dim": 128})
    config.save_pretrained(tmp_path)
    torch.cuda.empty_cache()
    before, total = torch.cuda.mem_get_info()
    with LLM(tmp_path, device="cuda", load_format="dummy", skip_tokenizer_init=True) as llm:
        heavy = SamplingParams(top_p=0.9, repetition_penalty=1.2, logprobs=20, max_tokens=4)
        llm.generate([prompt(200, seed) for seed in range(300)], heavy)
        llm.generate(prompt(9000), SamplingParams(prompt_logprobs=1))
        used = before - torch.cuda.mem_get_info()[0]
        assert 0.8 * min(total, before) < used < 0.905 * total
    assert before - torch.cuda.mem_get_info()[0] < 0.02 * total


def test_more_ranks_than_gpus_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("ENGINE_SHARE_GPU", raising=False)
    save_checkpoint(FAMILIES["llama"], tmp_path)
    with pytest.raises(ConfigError, match="ENGINE_SHARE_GPU"):
        LLM(tmp_path, tensor_parallel_size=torch.cuda.device_count() + 1, **OPTIONS)
