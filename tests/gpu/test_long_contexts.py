"""Attention at 128k positions, in a cache of more than 2^31 elements, against float32."""

from array import array

import pytest
import torch
from attention_cases import error_ratio, plan_tensor

from engine.attention.prefixes import PrefixPlanner
from engine.native import loader, ops

pytestmark = pytest.mark.gpu
LENGTH, BLOCK_SIZE, KV_HEADS, HEADS = 131_072 - 5, 16, 2, 8


@pytest.fixture(params=[(64, False), (96, False), (128, False), (256, False), (128, True), (256, True)], ids=str)
def context(request):
    """The caches, one sequence's blocks, which lie on both sides of element 2^31, and the coding of an FP8 cache."""
    head_size, fp8 = request.param
    loader.load("cuda")
    torch.manual_seed(0)
    shape, count = (BLOCK_SIZE, KV_HEADS, head_size), -(-LENGTH // BLOCK_SIZE)
    blocks = 2**31 // (2 * shape[0] * shape[1] * shape[2]) + count
    pool = torch.empty(blocks, 2, *shape, dtype=torch.float8_e4m3fn if fp8 else torch.bfloat16, device="cuda")
    table = blocks - 1 - torch.randperm(2 * count, device="cuda")[:count]
    pool[-2 * count :] = torch.randn(2 * count, 2, *shape, device="cuda")
    return pool[:, 0], pool[:, 1], table, torch.ones(3, *shape[1:]).bfloat16().cuda() if fp8 else None


def attend(context, q, counts, lengths, **options):
    keys, values, table, coding = context
    starts, lengths = torch.tensor([0, *counts]).cumsum(0).int().cuda(), torch.tensor(lengths).int().cuda()
    tables = table.int().repeat(len(counts), 1)
    options |= {"num_decodes": counts.count(1), "max_query_len": max(counts), "scale": q.shape[2] ** -0.5}
    return ops.paged_attention(q, keys, values, tables, starts, lengths, coding=coding, **options)


def reference(context, q, positions, window=LENGTH):
    k, v = (cache.float()[context[2]].flatten(0, 1) for cache in context[:2])
    scores = torch.einsum("qhgd,khd->hgqk", q.float().unflatten(1, (KV_HEADS, -1)), k) * q.shape[2] ** -0.5
    distance = torch.as_tensor(positions).cuda()[:, None] - torch.arange(len(k), device="cuda")
    weights = scores.masked_fill_((distance < 0) | (distance >= window), -torch.inf).softmax(-1)
    return torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2).cpu()


def queries(context, count):
    return 3 * torch.randn(count, HEADS, context[0].shape[3], dtype=torch.bfloat16, device="cuda")


@pytest.mark.parametrize("window", [LENGTH, 5000])
@pytest.mark.parametrize("invariant", [False, True])
def test_the_last_chunk_of_a_prompt_among_short_ones(context, window, invariant):
    counts, lengths = [7, 6501, 130, 50], [7, LENGTH, 300, 0]
    q, rows = queries(context, sum(counts)), torch.arange(0, sum(counts[:3]), 21)
    out = attend(context, q, counts, lengths, window=window, invariant=invariant)
    positions = torch.cat([torch.arange(end - count, end) for count, end in zip(counts, lengths, strict=True)])
    assert error_ratio(out[rows], reference(context, q[rows], positions[rows], window)) <= 1
    assert not out[-50:].any()


@pytest.mark.parametrize("shared", [False, True])
def test_decodes(context, shared):
    q, positions = queries(context, 40), [LENGTH - 1 - 37 * each for each in range(40)]
    plan = PrefixPlanner((0,), 1, 32, 66).plan([[array("i", context[2].tolist())]] * 40, positions)
    prefixes = plan_tensor(plan, 40).cuda() if shared else None
    out = attend(context, q, [1] * 40, [position + 1 for position in positions], prefixes=prefixes)
    assert error_ratio(out, reference(context, q, positions)) <= 1


def test_an_invariant_decode_that_blocks_share(context):
    q = queries(context, 1)
    out = attend(context, q, [1], [LENGTH], invariant=True)
    assert error_ratio(out, reference(context, q, [LENGTH - 1])) <= 1


def test_rows_are_written_to_their_slots(context):
    keys, values, table, coding = context
    blocks = torch.stack([table.min(), table.max()])
    k, v = torch.randint(-8, 8, (2, 2, *keys.shape[2:]), device="cuda").bfloat16()
    ops.write_kv(k, v, keys, values, (blocks * BLOCK_SIZE + 3).int(), coding)
    for cache, expected in ((keys, k if coding is None else k - coding[2]), (values, v)):
        assert torch.equal(torch.stack([cache[block, 3].bfloat16() for block in blocks.tolist()]), expected)
