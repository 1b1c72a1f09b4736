"""A request whose logits are not finite fails alone."""

import math
import shutil

import pytest
import torch
from oracle import GREEDY, TOLERANCE, prompt, worst_error
from safetensors.torch import load_file, save_file
from tiny_models import VOCAB

from engine import GenerationError, SamplingParams
from engine.attention.backend import NativeBackend
from engine.layers.decoder import Decoder

# The first token of the second of two ranks, which it looks up in place of all that it does not hold.
POISON = (VOCAB + 1) // 2
CAREFUL = {**GREEDY, "logit_bias": {POISON: -100}}
SOUND = SamplingParams(**CAREFUL, max_tokens=6, prompt_logprobs=1)


def sound(length, seed=0):
    return [token + (token == POISON) for token in prompt(length, seed)["prompt_token_ids"]]


@pytest.fixture(params=[1, 2], ids=["in turn", "planning ahead"])
def start(request, checkpoint, load, tmp_path):
    """Loads a model in which POISON's embedding is NaN."""

    def make(family="llama", **options):
        file = shutil.copytree(checkpoint(family)[0], tmp_path / family) / "model.safetensors"
        tensors = load_file(file)
        tensors["model.embed_tokens.weight"][POISON] = math.nan
        save_file(tensors, file)
        llm = load(file.parent, **options)
        llm._engine.limits = llm._engine.limits._replace(steps_in_flight=request.param)
        return llm

    return make


def results_of_failure(llm, *request):
    with pytest.raises(GenerationError, match=r"Request \d: .*NaN or infinite logits.*float16") as caught:
        llm.generate(*request)
    assert not llm._engine.scheduler.blocks.pool.references
    return caught.value.results


def assert_right(model, results):
    assert worst_error(model, results) < TOLERANCE


def leak_backwards(monkeypatch):
    """As tensor cores do, which multiply the values of a chunk's later tokens by 0."""
    attend = NativeBackend.attend

    def leaking(self, query, cache, batch, spec, out):
        attend(self, query, cache, batch, spec, out)
        for rows in out[: sum(batch.query_counts)].split(batch.query_counts):
            rows += 0 * rows[-1]

    monkeypatch.setattr(NativeBackend, "attend", leaking)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_each_kind_of_request_fails_alone_and_its_blocks_serve_again(checkpoint, start, family):
    llm, model = start(family, num_kv_blocks=24), checkpoint(family)[1]
    kinds = [
        {"temperature": 0},
        {"top_k": 5, "top_p": 0.9, "seed": 1, "logprobs": 2, "n": 2},
        {"repetition_penalty": 1.2, "logit_bias": {5: 1}},
        {"prompt_logprobs": 1, "max_tokens": 0, "n": 2},
    ]
    prompts = [sound(20), *([*sound(50, seed), POISON, 7] for seed in range(len(kinds))), sound(33)]
    first, *failed, last = results_of_failure(llm, prompts, [SOUND, *(SamplingParams(**k) for k in kinds), SOUND])
    assert all("NaN" in result.error for result in failed)
    assert {(out.finish_reason, len(out.token_ids)) for result in failed for out in result.outputs} == {("error", 0)}
    assert (first.error, last.error) == (None, None)
    assert_right(model, [first, last, *llm.generate([sound(length) for length in range(1, 60, 7)], SOUND)])


def test_a_request_that_fails_midway_keeps_its_tokens(start):
    params = SamplingParams(min_tokens=9, stop_token_ids=[POISON], logit_bias={POISON: 100}, max_tokens=30)
    llm = start()
    (sound_so_far,) = llm.generate([sound(5)], params)
    assert sound_so_far.outputs[0].token_ids[9:] == [POISON]  # A spare step may have run on it.
    (result,) = results_of_failure(llm, [sound(5)], SamplingParams(logit_bias={POISON: 100}, logprobs=0))
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([POISON], "error")
    assert math.isfinite(result.outputs[0].cumulative_logprob)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_p": 0.5}], ids=str)
def test_one_bad_logit_is_enough(start, monkeypatch, value, fields):
    llm, logits = start(), Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda *a: (x := logits(*a)).index_fill(1, x.new_tensor([9]).long(), value))
    (result,) = results_of_failure(llm, [sound(5)], SamplingParams(**fields))
    assert result.outputs[0].token_ids == []


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_spoilt_prefix_reaches_neither_a_neighbour_nor_a_later_request(checkpoint, start, monkeypatch, family):
    leak_backwards(monkeypatch)
    llm, model, params = start(family, enforce_eager=True), checkpoint(family)[1], SamplingParams(**CAREFUL, n=2)
    _, neighbour = results_of_failure(llm, [[*sound(36), POISON], [*sound(36), 5]], params)
    assert [len(output.token_ids) for output in neighbour.outputs] == [16, 16]
    results_of_failure(llm, [[*sound(36, 1), POISON]], params)
    hits = llm.get_counters().cached_prompt_tokens
    assert_right(model, [neighbour, *llm.generate([[*sound(36, 1), 5]], params)])
    assert llm.get_counters().cached_prompt_tokens == hits


def test_the_prefix_of_a_request_that_left_before_it_failed_does_no_harm(checkpoint, start, monkeypatch):
    leak_backwards(monkeypatch)
    llm = start(enforce_eager=True)
    request = llm._engine.intake.prepare([*sound(40), POISON, *sound(100)], SamplingParams())
    llm._engine.add(request)
    llm._engine.step()
    llm._engine.end(request, "abort")
    assert_right(checkpoint("llama")[1], llm.generate([sound(40)], SamplingParams(**CAREFUL)))
    assert llm.get_counters().cached_prompt_tokens == 32


def test_a_backend_that_reads_unused_rows_finds_them_cleared(checkpoint, start, monkeypatch):
    attend = NativeBackend.attend

    def reading_whole_blocks(self, query, cache, batch, spec, out):
        attend(self, query, cache, batch, spec, out)
        out += 0 * cache.values[batch.tables[cache.group][0].long()].sum()

    monkeypatch.setattr(NativeBackend, "attend", reading_whole_blocks)
    monkeypatch.setattr(NativeBackend, "reads_unused_rows", True)
    llm = start(enforce_eager=True, num_kv_blocks=3)
    results_of_failure(llm, [[POISON] * 47], SamplingParams(max_tokens=1))
    assert_right(checkpoint("llama")[1], llm.generate([sound(13)], SamplingParams(**CAREFUL, max_tokens=30)))


@pytest.mark.parametrize("start", [2], indirect=True)
@pytest.mark.slow
def test_two_ranks_fail_the_same_request(checkpoint, start, monkeypatch):
    monkeypatch.setenv("ENGINE_SHARE_GPU", "1")
    llm = start(tensor_parallel_size=2)
    *failed, result = results_of_failure(llm, [[POISON], [4, POISON], sound(20)], [SOUND, SamplingParams(), SOUND])
    assert all(each.error for each in failed)
    assert_right(checkpoint("llama")[1], [result])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_tensor_cores_spoil_no_neighbour_and_the_host_never_waits_to_check(start):
    llm, params = start(dtype="bfloat16"), SamplingParams(top_p=0.9, logprobs=1, logit_bias={POISON: -100})
    torch.cuda.set_sync_debug_mode("error")
    try:
        failed, neighbour = results_of_failure(llm, [[*sound(36), POISON], [*sound(36), 5]], params)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (bool(failed.error), neighbour.error) == (True, None)
