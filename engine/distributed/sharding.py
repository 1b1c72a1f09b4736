"""Which part of a dimension each rank holds."""

from typing import NamedTuple

from engine.errors import ConfigError, option


def share(total: int, index: int, parts: int) -> range:
    """One of `parts` consecutive ranges that cover `total` and differ in length by at most one."""
    base, extra = divmod(total, parts)
    start = index * base + min(index, extra)
    return range(start, start + base + (index < extra))


def scaled(heads: range, size: int, offset: int = 0) -> range:
    """The elements of these heads, in a dimension where the first head starts at `offset`."""
    return range(offset + heads.start * size, offset + heads.stop * size)


class HeadShare(NamedTuple):
    query: range
    kv: range


def check_ranks(heads: int, ranks: int) -> None:
    if ranks > heads:
        raise ConfigError(
            f"{option('tensor_parallel_size')} is {ranks}, but the model has {heads} attention heads. Use at most that."
        )


def share_heads(heads: int, kv_heads: int, rank: int, ranks: int) -> HeadShare:
    """Keep each query head with its KV head. Where ranks outnumber KV heads, several hold a copy of one."""
    group = heads // kv_heads
    if ranks <= kv_heads:
        kv = share(kv_heads, rank, ranks)
        return HeadShare(range(kv.start * group, kv.stop * group), kv)
    head = next(head for head in range(kv_heads) if rank in share(ranks, head, kv_heads))
    holders = share(ranks, head, kv_heads)
    within = share(group, rank - holders.start, len(holders))
    return HeadShare(range(head * group + within.start, head * group + within.stop), range(head, head + 1))
