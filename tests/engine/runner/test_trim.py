"""A trim that silently stops changes no output, so these count the rows that each layer really computes."""

import pytest
import torch
from oracle import GREEDY, assert_greedy_match, mixed_batch, prompt
from tiny_models import FAMILIES

from engine import SamplingParams
from engine.layers.attention import Attention
from engine.layers.mlp import MLP
from engine.runner.graphs import MAX_GRAPH_ROWS

ONE_TOKEN = SamplingParams(**GREEDY, max_tokens=1)


@pytest.fixture
def counted(monkeypatch, device):
    """Counts on the device, so that a graph counts when it is replayed and not when it is captured."""
    counts, places = torch.zeros(64, device=device), {}

    def counting(call):
        def wrapper(self, x, *arguments, **options):
            counts[places.setdefault(self, len(places))].add_(len(x))
            return call(self, x, *arguments, **options)

        return wrapper

    for block in (Attention, MLP):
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
