"""Two real processes, which join in each of the ways that they can."""

import pytest
from group_probe import Probe

from engine.distributed.mailboxes import MAILBOX_BYTES
from engine.errors import RankError
from engine.executor.parallel import rank_environments
from engine.executor.processes import Ranks


@pytest.fixture(scope="module")
def start():
    """The same ranks for as long as they live."""
    started = []

    def running():
        if not started or started[-1].failure:
            started.append(Ranks(rank_environments(2, "cpu"), Probe))
        return started[-1]

    yield running
    for ranks in started:
        ranks.close()


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ((2,), "SharedMemoryGroup"),
        ((1,), "GlooGroup"),
        ((2, 0, "os.memfd_create"), "GlooGroup"),
        ((2, 1, "pathlib.Path.readlink"), "GlooGroup"),
    ],
    ids=["one machine", "two machines", "no anonymous files", "one rank cannot see rank 0"],
)
def test_ranks_share_memory_only_when_all_of_them_can(start, arguments, kind):
    ranks, size = start(), MAILBOX_BYTES // 3
    assert ranks.call("join", *arguments) == kind
    first, second = list(range(size)), list(range(1, size + 1))
    assert ranks.call("collectives", size) == [list(range(1, 2 * size, 2)), [first, second], first]


@pytest.mark.slow
def test_three_ranks_over_gloo_add_every_element_in_their_order():
    ranks = Ranks(rank_environments(3, "cpu"), Probe)
    try:
        assert ranks.call("join", 1) == "GlooGroup"
        # Any other order loses the 1.
        assert ranks.call("ordered_sum", [[term] * 999 for term in (1e9, -1e9, 1.0)]) == [1] * 999
    finally:
        ranks.close()


def test_a_killed_rank_fails_the_call_and_leaves_no_file(start):
    ranks = start()
    ranks.call("join", 2)
    (name,) = ranks.call("shared_files")
    assert name.startswith("/memfd:pinion-")
    with pytest.raises(RankError, match="Rank 1 was killed"):
        ranks.call("die_during_all_reduce")
