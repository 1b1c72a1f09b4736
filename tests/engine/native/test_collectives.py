"""Threads stand in for the ranks here: the operators need only memory that all of them can reach."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from engine.native import ops

RANKS = 3
# Slots of 128 bytes, so that small tensors already take several rounds.
MAILBOX_BYTES = 128 + 2 * 128


def on_every_rank(work):
    mailboxes = torch.zeros(RANKS, MAILBOX_BYTES, dtype=torch.uint8)
    with ThreadPoolExecutor(RANKS) as pool:
        return [pool.submit(work, mailboxes, rank) for rank in range(RANKS)]


def test_every_rank_gets_the_same_sums(isa, dtype):
    inputs = [torch.randn(RANKS, size).to(dtype) for size in (0, 1, 32, 33, 64, 201)]

    def work(mailboxes, rank):
        results = [x[rank].clone() for x in inputs]
        for result in results:
            ops.shared_all_reduce(result, mailboxes, rank)
        return results

    for rank in on_every_rank(work):
        for result, x in zip(rank.result(), inputs, strict=True):
            assert torch.equal(result, sum(x.float()).to(dtype))


@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16])
def test_a_gather_stacks_the_ranks_in_order(dtype):
    x = torch.randint(100, (RANKS, 7, 31)).to(dtype)
    for rank in on_every_rank(lambda mailboxes, rank: ops.shared_all_gather(x[rank], mailboxes, rank)):
        assert torch.equal(rank.result(), x)


def test_ranks_that_are_out_of_step_all_fail():
    for rank in on_every_rank(lambda mailboxes, rank: ops.shared_all_reduce(torch.ones(4 + rank), mailboxes, rank)):
        with pytest.raises(RuntimeError, match="out of step"):
            rank.result()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rank": 1}, "no rank 1 among 1"),
        ({"x": torch.zeros(4, 4).T}, "x must be dense"),
        ({"x": torch.zeros(4).long()}, "must be float32, float16 or bfloat16"),
        ({"mailboxes": torch.zeros(1, 256)}, "dense uint8 matrix"),
        ({"mailboxes": torch.zeros(1, 128).byte()}, "larger than that"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    with pytest.raises(RuntimeError, match=message):
        ops.shared_all_reduce(**{"x": torch.zeros(4), "mailboxes": torch.zeros(1, 256).byte(), "rank": 0} | change)
