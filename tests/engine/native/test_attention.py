import functools
import math

import pytest
import torch
from attention_cases import CASES, MIXED, Case, error_ratio, make_problem

from engine.native import loader, ops


@functools.cache
def solved(name, dtype):
    problem = make_problem(CASES[name], dtype)
    return problem, problem.reference()


@pytest.mark.parametrize("name", CASES)
def test_attention_matches_the_reference(name, dtype, device):
    problem, expected = solved(name, dtype)
    tokens, heads, head_size = expected.shape
    surround = torch.full((tokens + 1, heads + 1, head_size), math.nan, dtype=dtype, device=device)

    out = ops.paged_attention(**problem.arguments(device), out=surround[:-1, :-1])

    assert error_ratio(out, expected) <= 1
    assert surround[-1].isnan().all()
    assert surround[:, -1].isnan().all()


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.window or case.soft_cap])
def test_the_cases_would_catch_a_lost_cap_or_a_window_off_by_one(name):
    problem, expected = solved(name, torch.float16)
    if problem.case.soft_cap:
        assert error_ratio(problem.reference(soft_cap=0).half(), expected) > 10
    if problem.case.window:
        assert error_ratio(problem.reference(window=problem.case.window + 1).half(), expected) > 1


@pytest.mark.parametrize("decodes", [(900,), (900, 3, 400)])
@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (32, 8), (50, 1)])
def test_a_decode_has_the_same_bits_however_threads_share_its_heads(isa, decodes, heads, kv_heads):
    problem = make_problem(Case(decodes=decodes, prefills=(), heads=heads, kv_heads=kv_heads), torch.float32)
    torch.set_num_threads(1)
    alone = ops.paged_attention(**problem.arguments("cpu"))
    assert error_ratio(alone, problem.reference()) <= 1
    for threads in (2, 5, 16):
        torch.set_num_threads(threads)
        assert torch.equal(ops.paged_attention(**problem.arguments("cpu"), out=torch.zeros_like(alone)), alone)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.shares])
def test_invariant_attention_matches_the_reference(name, dtype):
    loader.load("cuda")
    problem, expected = solved(name, dtype)
    assert error_ratio(ops.paged_attention(**problem.arguments("cuda"), invariant=True), expected) <= 1


# A GPU cuts the keys at the multiples of 2,560.
CUT = {
    "odd": Case(prefills=((70, 150),), heads=21, kv_heads=3, head_size=24, soft_cap=3.0, sinks=True),
    "window": Case(prefills=((70, 333),), heads=6, window=100, sinks=True),
    "fp8": Case(prefills=((40, 2580),), heads=3, kv_heads=1, fp8=True),
    "wide-window": Case(prefills=((90, 500),), heads=2, kv_heads=1, head_size=256, window=200),
}
LONG_CUT = {
    f"long-{size}": Case(
        prefills=((150, 5200),), heads=8, head_size=size, sinks=size < 128, soft_cap=4.0 * (size > 128)
    )
    for size in (64, 80, 128, 256, 512)
}


def check_any_cut(case, dtype, device):
    problem = make_problem(case, dtype)
    arguments, ((queries, length),) = problem.arguments(device), case.prefills
    whole = ops.paged_attention(**arguments, invariant=True)
    assert error_ratio(whole, problem.reference()) <= 1

    def attend(first, counts):
        """The queries from `first` on, as sequences with these numbers of them."""
        starts = torch.tensor([0, *counts], device=device).cumsum(0).int()
        parts = {
            "q": arguments["q"][first : first + sum(counts)],
            "block_table": arguments["block_table"].expand(len(counts), -1),
            "query_start": starts,
            "seq_lens": starts[1:] + (length - queries + first),
            "num_decodes": counts.count(1),
        }
        assert torch.equal(ops.paged_attention(**arguments | parts, invariant=True), whole[first : first + sum(counts)])

    attend(0, [1] * queries)
    attend(3, [1, 1, 2, 5, queries - 12])
    for first in range(0, queries, 13):
        attend(first, [1])


@pytest.mark.parametrize("name", CUT)
def test_a_query_has_the_same_bits_in_a_prompt_cut_anywhere_and_as_a_decode(name, dtype, device):
    check_any_cut(CUT[name], dtype, device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LONG_CUT)
def test_so_it_has_when_blocks_share_its_keys(name, dtype):
    loader.load("cuda")
    check_any_cut(LONG_CUT[name], dtype, "cuda")


def test_attention_allocates_a_dense_output(device):
    problem, expected = solved("group-3", torch.float32)
    out = ops.paged_attention(**problem.arguments(device))
    assert out.is_contiguous()
    assert error_ratio(out, expected) <= 1


def test_attention_survives_scores_that_overflow_exp(dtype, device):
    problem = make_problem(Case(**MIXED), dtype)
    problem.fused *= 16
    assert error_ratio(ops.paged_attention(**problem.arguments(device)), problem.reference()) <= 2


def test_rows_after_the_last_sequence_are_left_alone(dtype, device):
    problem, expected = solved("group-4", dtype)
    arguments = problem.arguments(device)
    arguments["q"] = torch.cat([arguments["q"], arguments["q"]])
    out = ops.paged_attention(**arguments, out=torch.full_like(arguments["q"], math.nan))
    assert error_ratio(out[: len(expected)], expected) <= 1
    assert out[len(expected) :].isnan().all()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_captured_graph_replays_with_other_lengths(dtype):
    loader.load("cuda")
    short = Case(decodes=(1, 0, 0), prefills=((40, 40), (10, 10)), spare_blocks=200)
    long = Case(decodes=(2000, 17, 300), prefills=((11, 500), (39, 60)))
    captured = make_problem(short, dtype).arguments("cuda")
    for name in ("k_cache", "v_cache"):
        captured[name] = captured[name].new_zeros(200, *captured[name].shape[1:])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ops.paged_attention(**captured)

    for case in (long, short):
        problem = make_problem(case, dtype, seed=1)
        for name, value in problem.arguments("cuda").items():
            if isinstance(value, torch.Tensor):
                captured[name][tuple(map(slice, value.shape))] = value
        graph.replay()
        assert error_ratio(out, problem.reference()) <= 1


@pytest.mark.parametrize("head_size", [6, 64])
@pytest.mark.parametrize("rotated", [False, True])
def test_an_fp8_cache_gets_the_nearest_codes_and_saturates(head_size, rotated, dtype, device):
    q, k, v = (torch.randn(3, 40, 2, head_size) * 2 ** torch.randint(-12, 10, (3, 40, 2, 1))).to(device, dtype)
    coding = (0.1 + torch.rand(3, 2, head_size)).to(device, dtype)
    slots = torch.randperm(48, dtype=torch.int32)[:40].index_fill_(0, torch.tensor(3), -1).to(device)
    rotation = torch.zeros_like(slots), torch.rand(1, head_size, device=device)
    wide = torch.zeros(2, 3, 16, 2, head_size, dtype=dtype, device=device)
    narrow = wide.to(torch.float8_e4m3fn)
    for caches, options in ((wide, {}), (narrow, {"coding": coding})):
        if rotated:
            ops.rope_write_kv(q.clone(), k, v, *rotation, *caches, slots, **options)
        else:
            ops.write_kv(k, v, *caches, slots, **options)

    keys, values = wide.float().flatten(1, 2)
    expected = torch.stack([(keys - coding[2]) / coding[0], values / coding[1]]).clamp(-448, 448).to(narrow.dtype)
    written = torch.isin(torch.arange(48, device=device), slots)
    assert torch.equal(narrow.float().flatten(1, 2), expected.float() * written[:, None, None])
