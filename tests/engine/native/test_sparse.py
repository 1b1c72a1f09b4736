"""DeepSeek-V4.1's CUDA kernels against their plain forms, which models/test_deepseek.py holds to the oracle."""

import math

import pytest
import torch

from engine.native import loader, sparse, streams

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)]
ERRORS = {torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


@pytest.fixture(autouse=True)
def _library():
    loader.load("cuda")


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to("cuda", dtype)


def integers(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32).cuda()


def assert_close(actual, expected, error):
    assert (actual.float() - expected).abs().max() <= error * expected.abs().max()


@pytest.mark.parametrize("rounding", sparse.ROUNDINGS)
@pytest.mark.parametrize(
    ("heads", "size", "pairs", "undo"), [(1, 512, 32, False), (64, 512, 32, True), (3, 96, 5, False)]
)
def test_rotation_and_rounding(dtype, rounding, heads, size, pairs, undo):
    x = (random(37, heads * size + 8) * (2 * random(37, 1)).exp()).to(dtype)[:, 8:].unflatten(1, (heads, size))
    x[0] = 0
    turns = torch.polar(torch.ones(37, pairs, device="cuda"), 3 * random(37, pairs))
    expected = sparse.rotate_and_round(x.cpu(), turns.cpu(), rounding, undo=undo)
    actual = sparse.rotate_and_round(x, turns, rounding, undo=undo).cpu()
    # A fused multiply and add moves a value that was all but tied.
    assert (actual != expected).float().mean() < 1e-3
    assert torch.equal(actual[..., : size - 64], expected[..., : size - 64])


@pytest.mark.parametrize(
    ("rows", "heads", "size", "near", "far"),
    [(1, 64, 512, 128, 512), (300, 64, 512, 128, 512), (9, 32, 512, 128, 0), (5, 3, 64, 8, 4), (7, 70, 288, 33, 65)],
)
def test_attention(dtype, rows, heads, size, near, far):
    queries, sinks = 2 * random(rows, heads, size, dtype=dtype), 4 * random(heads)
    window, shared = random(40, 2, 16, size, dtype=dtype)[:, 1], random(90, 8, size + 128, dtype=dtype)[..., :size]
    lists = [
        (window, integers(-100, 640, rows, near).clamp_(min=-1)),
        (shared, integers(-100, 720, rows, far).clamp_(min=-1)),
    ]
    for entries, slots in lists:
        slots[1:2], slots[2:3, :40] = -1, -1
        entries[0, 0], slots[slots == 0] = math.nan, -1
    expected = sparse.sparse_attention(queries.float(), sinks, *lists)
    assert_close(sparse.sparse_attention(queries, sinks, *lists), expected, ERRORS[dtype])


@pytest.mark.parametrize("block", [0, 1, 8])
@pytest.mark.parametrize(
    ("rows", "sequences", "heads", "size", "columns"),
    [(1, 1, 32, 128, 4096), (70, 1, 32, 128, 1001), (6, 3, 5, 32, 33)],
)
def test_index_scores(dtype, rows, sequences, heads, size, columns, block):
    queries, weights = random(rows, heads, size, dtype=dtype), random(rows, heads, dtype=dtype)
    keys, table = random(50, 8, 64 + size, dtype=dtype)[..., 64:], integers(0, 50, 3, -(-columns // 8))
    owners = integers(0, 3, rows if sequences > 1 else 1)
    visible = integers(columns // 3, columns + 1, rows)
    visible[1:2] = 0
    candidates = integers(-1, columns // block, rows, -(-columns // block)) if block else None
    rest = table, owners, visible, candidates, block or 1, columns
    actual, expected = (sparse.index_scores(each, weights, keys, *rest) for each in (queries, queries.float()))
    assert torch.equal(actual.isneginf(), expected.isneginf())
    assert_close(actual.nan_to_num(neginf=0), expected.nan_to_num(neginf=0), 1e-5)


@pytest.mark.parametrize(("rows", "size", "iterations"), [(1, 5120, 20), (300, 5120, 20), (3, 8, 1), (2, 9000, 2)])
def test_mixing_streams(dtype, rows, size, iterations):
    held, result = 3 * random(rows, 4, size, dtype=dtype), random(rows, size, dtype=dtype)
    rest, wide = (3 * random(rows, 2, 24), random(24), 1e-20, 1e-6, iterations), held.float()
    expected, shares = streams.mix_streams(wide, result.float(), *rest)
    actual = streams.mix_streams(held, result, *rest)
    assert_close(held, wide, ERRORS[dtype])
    assert_close(actual[0], expected, ERRORS[dtype])
    assert_close(actual[1], shares, 1e-5)


def test_shapes_that_a_kernel_cannot_take_are_refused(dtype):
    x, slots = random(2, 4, 64, dtype=dtype), integers(0, 4, 2, 4)
    with pytest.raises(RuntimeError, match="pairs can turn"):
        torch.ops.pinion.rotate_and_round(x, random(2, 33, 2), False, 0)
    with pytest.raises(RuntimeError, match="power of two"):
        sparse.sparse_attention(x, random(4), (x[:, :3], slots), (x, slots))
    with pytest.raises(RuntimeError, match="do not cover"):
        sparse.index_scores(x, random(2, 4, dtype=dtype), x, slots, slots[0, :1], slots[0, :2], slots, 2, 9)
