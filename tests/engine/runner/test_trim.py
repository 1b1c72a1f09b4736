"""A trim that silently stops changes no output, so these count the rows that each layer really computes."""

import pytest
import torch
from deepseek_oracle import TINY, UNROUNDED, DeepseekOracle, save_deepseek
from oracle import GREEDY, TOLERANCE, assert_greedy_match, mixed_batch, prompt, worst_error
from tiny_models import FAMILIES

from engine import SamplingParams
from engine.errors import ConfigError
from engine.layers.attention import Attention
from engine.layers.compressed_attention import CompressedAttention
from engine.layers.experts import Mixture
from engine.layers.mlp import MLP
from engine.runner.graphs import MAX_GRAPH_ROWS

ONE_TOKEN = SamplingParams(**GREEDY, max_tokens=1)
# The tiny DeepSeek's last KV source is layer 4. Three layers follow it, and each has a window of 8.
EXACT, BOUNDED = 1 + 3 * 7, 8


@pytest.fixture
def counted(monkeypatch, device):
    """Counts on the device, so that a graph counts when it is replayed and not when it is captured."""
    counts, places = torch.zeros(512, device=device), {}

    def counting(call):
        def wrapper(self, x, *arguments, **options):
            counts[places.setdefault(self, len(places))].add_(len(x))
            return call(self, x, *arguments, **options)

        return wrapper

    for block in (Attention, MLP, CompressedAttention, Mixture):
        monkeypatch.setattr(block, "__call__", counting(block.__call__))

    def rows_by_layer(llm, *request):
        counts.zero_()
        results = llm.generate(*request)
        layers = llm._engine.executor.runner.model.layers
        attention, mlp = (
            [int(counts[places[getattr(layer, name)]]) for layer in layers] for name in ("attention", "mlp")
        )
        assert attention == mlp
        return mlp, results

    return rows_by_layer


@pytest.mark.parametrize(("family", "trunk", "tail"), [("llama", 2, 1), ("opt-350m", 2, 1), ("gemma4", 3, 4)])
def test_the_tail_runs_on_one_row_of_a_chunked_prompt(checkpoint, load, counted, family, trunk, tail):
    folder, model = checkpoint(family)
    rows, results = counted(load(folder, enforce_eager=True), prompt(101), ONE_TOKEN)
    assert rows == [101] * trunk + [1] * tail
    assert_greedy_match(model, results)


def test_scored_prompts_keep_their_rows_in_a_mixed_batch(checkpoint, load, counted):
    folder, model = checkpoint("gemma4")
    params = [SamplingParams(**GREEDY, max_tokens=5), SamplingParams(**GREEDY, max_tokens=1, prompt_logprobs=0)]
    rows, results = counted(load(folder, enforce_eager=True), [prompt(30), prompt(100)], params)
    assert rows == [30 + 4 + 100] * 3 + [5 + 100] * 4
    assert_greedy_match(model, results)


def test_a_prefix_hit_is_trimmed_too(checkpoint, load, counted):
    folder, model = checkpoint("gemma4")
    llm = load(folder, enforce_eager=True)
    llm.generate(prompt(101), ONE_TOKEN)
    rows, results = counted(llm, prompt(101), ONE_TOKEN)
    assert (rows, results[0].num_cached_tokens) == ([5] * 3 + [1] * 4, 96)
    assert_greedy_match(model, results)


def test_switched_off_every_layer_runs_every_row(checkpoint, load, counted):
    rows, _ = counted(load(checkpoint("gemma4")[0], trim_prefill=False, enforce_eager=True), prompt(101), ONE_TOKEN)
    assert rows == [101] * 7


@pytest.mark.parametrize("family", FAMILIES)
def test_results_are_the_same_untrimmed(checkpoint, load, family):
    folder, model = checkpoint(family)
    assert_greedy_match(model, load(folder, trim_prefill=False).generate(*mixed_batch()))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("trim", [True, False])
def test_graphs_trim_as_eager_steps_do_on_both_sides_of_their_limit(checkpoint, load, counted, trim):
    folder, model = checkpoint("gemma4")
    llm = load(folder, max_num_batched_tokens=1024, trim_prefill=trim, num_kv_blocks=1024)
    # A graph pads its rows, which shows that it ran.
    for lengths, computed in (((250, 261), MAX_GRAPH_ROWS), ((250, 263), MAX_GRAPH_ROWS + 1)):
        rows, results = counted(llm, [prompt(length, seed=computed) for length in lengths], ONE_TOKEN)
        assert rows == [computed] * 3 + [2 if trim else computed] * 4
        assert_greedy_match(model, results)


@pytest.mark.parametrize(
    ("options", "replayed"), [({}, EXACT), ({"swa_bounded_replay": True}, BOUNDED), ({"trim_prefill": False}, 101)]
)
def test_a_replay_keeps_its_rows_on_both_sides_of_its_threshold(deepseek, load, counted, options, replayed):
    folder, model = deepseek
    llm = load(folder, enforce_eager=True, **UNROUNDED, **options)
    for length in (replayed - 1, replayed, replayed + 1, 101) if replayed < 101 else (101,):
        rows, results = counted(llm, prompt(length), SamplingParams(**GREEDY, max_tokens=3))
        assert rows == [length + 2] * 4 + [min(length, replayed) + 2] * 4
        if replayed == BOUNDED < length:
            assert worst_error(model, results) > 10 * TOLERANCE
        else:
            assert_greedy_match(model, results)


def test_the_last_kv_source_projects_queries_for_the_replayed_rows_alone(deepseek, load):
    llm, seen = load(deepseek[0], enforce_eager=True, max_num_batched_tokens=128), []
    attention = llm._engine.executor.runner.model.layers[4].attention
    for name in ("_both", "_kv", "_latent", "_query"):
        matrix = getattr(attention, name)
        setattr(attention, name, lambda x, name=name, matrix=matrix: seen.append((name, len(x))) or matrix(x))
    llm.generate(prompt(101), ONE_TOKEN)
    assert seen == [("_kv", 101), ("_latent", EXACT), ("_query", EXACT)]


def test_a_bounded_replay_keeps_every_scored_row_and_caches_nothing_approximate(deepseek, load, counted):
    folder, model = deepseek
    llm, tokens = load(folder, enforce_eager=True, swa_bounded_replay=True, **UNROUNDED), prompt(66)["prompt_token_ids"]
    first, again = (llm.generate([tokens], SamplingParams(**GREEDY, max_tokens=3))[0] for _ in range(2))
    assert (again.num_cached_tokens, again.outputs[0].token_ids) == (48, first.outputs[0].token_ids)
    rows, results = counted(llm, [tokens, prompt(30)], SamplingParams(**GREEDY, max_tokens=1, prompt_logprobs=0))
    assert rows == [66 + 30] * 8
    assert_greedy_match(model, results)


@pytest.mark.slow
@pytest.mark.usefixtures("deepseek")
def test_how_far_each_replay_moves_the_released_forty_layers(load, counted, tmp_path):
    """Narrow layers, with Flash's schedule and window. It prints the figures in docs/models.md."""
    flash = ("num_hidden_layers", "sliding_window", "compress_ratios", "max_position", "rope_scaling")
    narrow = {name: value for name, value in TINY.items() if not (name.startswith(flash) or "source" in name)}
    narrow |= {
        "index_topk": 32,
        "candidate_topk_blocks": 32,
        "head_dim": 32,
        "index_n_heads": 16,
        "engram_layer_ids": [1, 14],
    }
    folder, moved = save_deepseek(narrow, tmp_path), {}
    options = {"max_num_batched_tokens": 1024, "num_kv_blocks": 8192, "enforce_eager": True, "max_model_len": 4096}
    prompts, params = (
        [prompt(2600, seed) for seed in range(2)],
        SamplingParams(temperature=0, max_tokens=1, logprobs=20),
    )
    full = load(folder, trim_prefill=False, **options, **UNROUNDED)
    assert_greedy_match(DeepseekOracle(folder), full.generate(prompt(140), SamplingParams(**GREEDY, max_tokens=3)))
    expected = [result.outputs[0].logprobs[0] for result in full.generate(prompts, params)]
    for bounded, replayed in ((False, 1 + 19 * 127), (True, 128)):
        rows, results = counted(load(folder, swa_bounded_replay=bounded, **options, **UNROUNDED), prompts, params)
        assert rows == [2 * 2600] * 20 + [2 * replayed] * 20
        pairs = zip((result.outputs[0].logprobs[0] for result in results), expected, strict=True)
        gaps = torch.tensor([abs(a[token].logprob - b[token].logprob) for a, b in pairs for token in a.keys() & b])
        moved[bounded] = gaps.median()
        print(f"{bounded=}: median {gaps.median():.1e}, largest {gaps.max():.1e}, over {len(gaps)} tokens")
    assert moved[False] < TOLERANCE < moved[True]


def test_a_bounded_replay_is_refused_where_it_could_do_nothing(checkpoint, load):
    with pytest.raises(ConfigError, match="needs a model whose last layers keep only a window"):
        load(checkpoint("llama")[0], swa_bounded_replay=True)
    with pytest.raises(ConfigError, match="so leave trim_prefill on"):
        load(checkpoint("llama")[0], swa_bounded_replay=True, trim_prefill=False)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.filterwarnings("error:The CUDA Graph is empty")
def test_graphs_replay_as_eager_steps_do(deepseek, load, counted, bounded):
    options = {"max_num_batched_tokens": 1024, "num_kv_blocks": 2048, "swa_bounded_replay": bounded, **UNROUNDED}
    graphed, eager = (load(deepseek[0], enforce_eager=flag, **options) for flag in (False, True))
    replayed, padded = (BOUNDED, 8) if bounded else (EXACT, 32)
    # A graph pads its rows, which shows that it ran.
    for lengths, trunk, tail in (
        ([replayed - 1], padded, padded),
        ([replayed + 1], 32 if padded > 8 else 16, padded),
        ([100], 128, padded),
        ([170, 170, 171], MAX_GRAPH_ROWS, 32 if bounded else 96),
        ([170, 171, 172], MAX_GRAPH_ROWS + 1, 32 if bounded else 96),
    ):
        prompts = [prompt(length, seed=(index, trunk)) for index, length in enumerate(lengths)]
        rows, results = counted(graphed, prompts, ONE_TOKEN)
        assert rows == [trunk] * 4 + [tail] * 4
        for ours, theirs in zip(results, eager.generate(prompts, ONE_TOKEN), strict=True):
            (actual,), (expected,) = ours.outputs[0].logprobs, theirs.outputs[0].logprobs
            assert all(abs(actual[token].logprob - entry.logprob) < TOLERANCE for token, entry in expected.items())
