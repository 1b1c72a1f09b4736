"""A table of paged-attention problems, with inputs that punish stray reads and a float64 reference."""

import math
from array import array
from dataclasses import dataclass, replace

import torch

from engine.attention.prefixes import PrefixPlanner

# Far outside any cache, so that following a stale entry is a fault and not a lucky read.
STALE = 2**30


@dataclass(frozen=True)
class Case:
    decodes: tuple = ()  # Sequence lengths; 0 is padding.
    prefills: tuple = ()  # (queries, sequence length)
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    block_size: int = 16
    window: int = 0
    soft_cap: float = 0.0
    spare_blocks: int = 1
    misaligned: bool = False
    sinks: bool = False
    shares: tuple = ()  # (decode, an earlier one, how many of that one's first tokens it has)
    band: int = 32
    fp8: bool = False

    @property
    def sequences(self):
        return [(1, length) for length in self.decodes] + list(self.prefills)


MIXED = {"decodes": (1, 37, 0, 150), "prefills": ((70, 70), (1, 18), (3, 0), (21, 140))}
# A trunk with two branches, a second tree, a sequence on its own, padding and a prefill.
FOREST = {
    "decodes": (700, 641, 900, 333, 0, 520, 290, 400, 257),
    "prefills": ((20, 50),),
    "shares": ((2, 0, 272), (3, 0, 272), (1, 0, 640), (5, 2, 496), (8, 6, 256)),
}
CROWD = {"decodes": tuple(range(1110, 1180)), "shares": tuple((each, 0, 1104) for each in range(1, 70))}

CASES = {
    "page-edges": Case(decodes=(15, 16, 17, 63, 64, 65, 128, 129), prefills=((16, 16), (17, 32), (2, 65), (65, 129))),
    "many-decodes": Case(decodes=tuple(i * 7 % 90 for i in range(150))),
    "many-decodes-odd-heads": Case(decodes=tuple(i * 7 % 90 for i in range(40)), heads=21, kv_heads=3, window=50),
    "many-prefills": Case(prefills=tuple((1 + i * 5 % 23, 23 + 8 * i) for i in range(40)), heads=8, kv_heads=8),
    "many-wide-prefills": Case(
        prefills=tuple((1 + i * 5 % 23, 23 + 8 * i) for i in range(36)), heads=16, kv_heads=8, head_size=128
    ),
    "long-decode": Case(decodes=(3001, 5, 0, 700), heads=8, head_size=128),
    "long-decode-window": Case(decodes=(3001, 5, 700), window=650, soft_cap=3.0),
    "long-prefill": Case(prefills=((300, 620),), heads=4, kv_heads=1, head_size=128),
    "long-prefill-window": Case(prefills=((300, 620),), heads=1, kv_heads=1, window=290),
    "wide-table": Case(decodes=(200, 3), spare_blocks=2000),
    "only-padding": Case(decodes=(0, 0), prefills=((2, 0),)),
    "misaligned": Case(**MIXED, misaligned=True),
    "cap": Case(**MIXED, soft_cap=2.0),
    "gemma2": Case(**MIXED, head_size=256, window=40, soft_cap=5.0),
    "gemma4": Case(**MIXED, heads=8, kv_heads=1, head_size=512, window=40),
    "window-and-cap": Case(**MIXED, head_size=128, window=24, soft_cap=2.0, block_size=32),
    "long-prefill-256": Case(prefills=((300, 620),), head_size=256),
    "long-prefill-256-window": Case(prefills=((333, 620), (150, 150)), head_size=256, window=200, soft_cap=4.0),
    "many-prefills-256": Case(
        prefills=tuple((1 + i * 5 % 23, 23 + 8 * i) for i in range(36)), heads=8, kv_heads=8, head_size=256
    ),
    **{f"sinks-{size}": Case(**MIXED, heads=6, head_size=size, window=40, sinks=True) for size in (64, 80, 256)},
    "sinks-long-decode": Case(decodes=(3001, 5, 0), heads=40, sinks=True, soft_cap=3.0),
    **{f"forest-{size}": Case(**FOREST, head_size=size) for size in (64, 96, 128, 256, 512)},
    "forest-sinks-and-cap": Case(**FOREST, heads=6, head_size=128, soft_cap=3.0, sinks=True),
    "crowd": Case(**CROWD, heads=4, kv_heads=1, head_size=128),
    "crowd-past-a-tile": Case(**CROWD, heads=7, kv_heads=1, band=64),
    "crowd-past-a-tile-80": Case(**CROWD, heads=7, kv_heads=1, head_size=80, band=64),
    **{f"window-{size}": Case(**MIXED, window=size) for size in (1, 16, 33, 100)},
    **{f"group-{size}": Case(**MIXED, heads=2 * size) for size in (1, 3, 4, 7, 8, 16)},
    "group-71": Case(decodes=(90, 2), prefills=((5, 40),), heads=71, kv_heads=1),
    **{f"head-{size}": Case(**MIXED, head_size=size) for size in (8, 24, 80, 96, 128, 136, 256, 264, 512)},
    **{f"block-{size}": Case(**MIXED, block_size=size, window=90) for size in (32, 64, 256)},
}
_IN_FP8 = (
    "page-edges long-decode-window long-prefill long-prefill-256-window only-padding misaligned window-and-cap gemma4 "
    "head-24 head-80 block-64 sinks-80 forest-64 forest-128 forest-256 forest-512"
)
CASES |= {f"fp8-{name}": replace(CASES[name], fp8=True) for name in _IN_FP8.split()}


@dataclass
class Problem:
    case: Case
    fused: torch.Tensor  # q is a slice of this.
    pool: torch.Tensor  # The caches are interleaved block by block.
    table: torch.Tensor
    keys: list
    values: list
    sinks: torch.Tensor | None
    coding: torch.Tensor | None

    def arguments(self, device):
        """The keyword arguments of `ops.paged_attention`."""
        case, (queries, lengths) = self.case, zip(*self.case.sequences, strict=True)
        pool = self.pool.to(device)
        return {
            "q": self._q(self.fused.to(device)),
            "k_cache": pool[:, 0],
            "v_cache": pool[:, 1],
            "block_table": self.table.to(device)[:, :-1],
            "query_start": torch.tensor((0, *queries), device=device).cumsum(0).int(),
            "seq_lens": torch.tensor(lengths, dtype=torch.int32, device=device),
            "num_decodes": len(case.decodes),
            "max_query_len": max(queries),
            "scale": case.head_size**-0.5,
            "window": case.window,
            "soft_cap": case.soft_cap,
            "sinks": self.sinks.to(device) if case.sinks else None,
            "coding": self.coding.to(device) if case.fp8 else None,
            "prefixes": self.prefixes().to(device) if case.shares else None,
        }

    def prefixes(self):
        decodes = self.case.decodes
        tables = [[array("i", row)] for row in self.table[: len(decodes)].tolist()]
        plan = PrefixPlanner((0,), 1, self.case.band, 16).plan(tables, [max(0, length - 1) for length in decodes])
        return plan_tensor(plan, len(decodes))

    def reference(self, *, window=None, soft_cap=None):
        case = self.case
        window = case.window if window is None else window
        soft_cap = case.soft_cap if soft_cap is None else soft_cap
        queries = self._q(self.fused).double().split([count for count, _ in case.sequences])
        outputs = []
        for q, k, v in zip(queries, self.keys, self.values, strict=True):
            grouped = q.unflatten(1, (case.kv_heads, -1))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, k.double()) * case.head_size**-0.5
            if soft_cap:
                scores = soft_cap * torch.tanh(scores / soft_cap)
            distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
            scores = scores.masked_fill((distance < 0) | (distance >= (window or math.inf)), -math.inf)
            if case.sinks:
                sinks = self.sinks.double().view(case.kv_heads, -1, 1, 1).expand(-1, -1, len(q), 1)
                scores = torch.cat([scores, sinks], -1)
            weights = scores.softmax(-1)[..., : len(k)]
            outputs.append(torch.einsum("hgqk,khd->qhgd", weights, v.double()).flatten(1, 2))
        return torch.cat(outputs)

    def _q(self, fused):
        start = 3 if self.case.misaligned else 8
        return fused[:, start : start + self.case.heads * self.case.head_size].unflatten(1, (self.case.heads, -1))


def plan_tensor(plan, sequences):
    return torch.tensor([[*line, *[0] * (plan.size(sequences) - len(line))] for line in plan.lines]).int()


def make_problem(case, dtype, seed=0):
    """Every cache row that no query may see holds NaN, and every table entry that none needs is STALE."""
    generator = torch.Generator().manual_seed(seed)
    size, shape = case.block_size, (case.kv_heads, case.head_size)
    counts = [-(-length // size) for _, length in case.sequences]
    free = torch.randperm(sum(counts) + 2, generator=generator)
    pool = torch.full((len(free), 2, size, *shape), math.nan, dtype=dtype)
    table = torch.full((len(counts), max(counts) + case.spare_blocks + 1), STALE, dtype=torch.int32)
    keys, values = [], []
    # Scales of few bits, which leave the widened codes exact.
    coding = (torch.randint(1, 16, (3, *shape), generator=generator) / 32).to(dtype) if case.fp8 else None
    for row, (queries, length), count in zip(table, case.sequences, counts, strict=True):
        blocks, free = free[:count], free[count:]
        k, v = torch.randn(2, length, *shape, generator=generator).to(dtype)
        if case.fp8:
            k, v = (torch.stack([k, v]) / coding[:2, None]).to(torch.float8_e4m3fn).to(dtype)
        first = max(0, length - queries - case.window + 1) if case.window else 0
        seen = torch.arange(first, length)
        pool[blocks[seen // size], :, seen % size] = torch.stack([k[seen], v[seen]], dim=1)
        row[first // size : count] = blocks[first // size :]
        keys.append(k * coding[0] if case.fp8 else k)
        values.append(v * coding[1] if case.fp8 else v)
    for decode, other, length in case.shares:
        table[decode, : length // size] = table[other, : length // size]
        keys[decode][:length], values[decode][:length] = keys[other][:length], values[other][:length]
    tokens = sum(queries for queries, _ in case.sequences)
    fused = 2 * torch.randn(tokens, case.heads * case.head_size + (13 if case.misaligned else 16), generator=generator)
    sinks = 4 + 3 * torch.randn(case.heads, generator=generator) if case.sinks else None
    pool = pool.to(torch.float8_e4m3fn) if case.fp8 else pool
    return Problem(case, fused.to(dtype), pool, table, keys, values, sinks, coding)


def error_ratio(actual, expected):
    """The worst error as a share of what the dtype allows, which scales with each head's largest output."""
    tolerance = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}[actual.dtype]
    allowed = tolerance * expected.abs().amax(-1, keepdim=True) + 1e-30
    return ((actual.cpu().double() - expected).abs() / allowed).nan_to_num(math.inf).max().item()
