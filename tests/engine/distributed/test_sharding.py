import pytest

from engine.distributed.sharding import share_heads


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (12, 12), (8, 1), (14, 2), (32, 8)])
def test_every_rank_count_covers_each_head_once_beside_its_kv_head(heads, kv_heads):
    for ranks in range(1, heads + 1):
        shares = [share_heads(heads, kv_heads, rank, ranks) for rank in range(ranks)]
        assert [head for share in shares for head in share.query] == list(range(heads))
        for query, kv in shares:
            local_group = len(query) // len(kv)
            assert [kv[i // local_group] for i in range(len(query))] == [h // (heads // kv_heads) for h in query]
