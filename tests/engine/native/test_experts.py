"""Routing and the grouped products, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from engine.layers.formats.dense import DenseMatrix
from engine.layers.formats.packed import packed_matrix
from engine.native import loader
from engine.native.experts import MAX_EXPERTS, MAX_TOP, Gate, Routing, route, sum_experts
from engine.native.ops import PANEL

ERRORS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
ACTIVATIONS = {"silu": F.silu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}
MANY_TILES = pytest.param(2500, 584, 264, marks=pytest.mark.slow)  # More than an H100 runs at once.


def assert_close(actual, expected):
    assert (actual.cpu().double() - expected).abs().max() <= ERRORS[actual.dtype] * expected.abs().max()


def assert_sorted(routes, held):
    """Each choice of a held expert has a place of its own, in that expert's span and in one of its tiles."""
    choices, places, sources, tiles = (t.cpu() for t in (routes.choices, routes.places, *routes.groups[:2]))
    ours = (choices >= held.start) & (choices < held.stop)
    owners = (choices[ours] - held.start).sort().values
    assert (places[~ours] == -1).all()
    assert places[ours].sort().values.tolist() == list(range(len(owners)))
    assert torch.equal(owners[places[ours]], choices[ours] - held.start)
    assert sources[places[ours]].tolist() == ours.nonzero()[:, 0].tolist()
    assert not sources[len(owners) :].any()
    tiled = [(start + i, expert) for expert, start, count, _ in tiles.tolist() for i in range(count)]
    assert tiled == list(enumerate(owners.tolist()))
    assert (tiles[:, 2].sign().diff() <= 0).all()
    assert tiles[:, 2].max() <= routes.groups.tile_rows if len(tiles) else not held


@pytest.mark.parametrize(
    ("rows", "routing", "held"),
    [
        (1, Routing(128, 8), range(128)),
        (16, Routing(5, 2, normalise=False), range(3, 5)),
        (17, Routing(384, 6, "sqrt_softplus", multiplier=1.5), range(192, 384)),
        (16, Routing(MAX_EXPERTS, MAX_TOP, "sqrt_softplus", normalise=False), range(MAX_EXPERTS)),
        (1500, Routing(129, 7), range(65)),
        (3, Routing(1, 1), range(1, 1)),
    ],
    ids=str,
)
@pytest.mark.parametrize("extras", [False, True])
def test_rows_choose_the_best_experts(device_type, dtype, rows, routing, held, extras):
    logits = (3 * torch.randn(rows, routing.experts + 3)).to(dtype)[:, 3:]
    bias, scales = torch.rand(2, routing.experts) if extras else (torch.zeros(1), torch.ones(routing.experts))
    given = {"bias": bias.to(device_type), "scales": scales.to(device_type)} if extras else {}
    routes = route(logits.to(device_type), routing, held, **given)
    scores = logits.double().softmax(1) if routing.scores == "softmax" else F.softplus(logits.double()).sqrt()
    choices = routes.choices.cpu().long()
    assert choices.sort().values.diff().all()
    torch.testing.assert_close(
        *[(scores + bias).gather(1, choices), (scores + bias).topk(routing.top).values], atol=0, rtol=1e-6
    )
    weights = scores.gather(1, choices)
    weights = weights / weights.sum(1, keepdim=True) if routing.normalise else weights
    assert_close(routes.weights, weights * routing.multiplier * scales[choices])
    assert_sorted(routes, held)


def test_ties_go_to_the_first_and_a_bad_row_spoils_only_itself(device_type):
    logits = torch.zeros(4, 70)
    logits[1, 40], logits[2], logits[3, [69, 33, 1]] = math.nan, -math.inf, 1
    routes = route(logits.to(device_type), Routing(70, 3), range(70))
    assert routes.choices[[0, 3]].tolist() == [[0, 1, 2], [1, 33, 69]]
    assert routes.weights.isnan().all(1).tolist() == [False, True, True, False]
    assert_sorted(routes, range(70))


def stacked(weights, device):
    tall = weights.flatten(0, 1)
    if device == "cuda":
        return DenseMatrix(tall.cuda())
    return packed_matrix(F.pad(tall, (0, 0, 0, -len(tall) % PANEL)), len(tall), tall.dtype, None)


@pytest.mark.parametrize("gate", [None, Gate("silu")], ids=["plain", "gated"])
def test_a_rows_products_have_the_same_bits_in_tiles_of_any_height(device_type, dtype, gate):
    x, logits = torch.randn(200, 520).to(device_type, dtype), torch.randn(200, 3).to(device_type)
    matrix = stacked((torch.randn(3, 272, 520) / 20).to(dtype), device_type)

    def products(rows):
        routes = route(logits[:rows], Routing(3, 2), range(3))
        return matrix.grouped(x[:rows], routes.groups, gate)[routes.places]

    whole = products(200)
    for rows in (1, 8, 30):
        assert torch.equal(products(rows), whole[:rows]), rows


def expected_products(x, weights, choices, gate):
    """[rows, top, outputs], where `x` has a row for each row or for each choice."""
    y = torch.zeros(*choices.shape, weights.shape[1], dtype=torch.float64)
    for expert, matrix in enumerate(weights.double()):
        y[choices == expert] = x.double().expand(*choices.shape, -1)[choices == expert] @ matrix.T
    if not gate:
        return y
    gates, others = y.chunk(2, -1)
    return ACTIVATIONS[gate.activation](gates.clamp(max=gate.limit)) * others.clamp(-gate.limit, gate.limit)


@pytest.mark.parametrize("gate", [Gate("silu"), Gate("gelu_tanh", 1.0)], ids=["silu", "limited gelu"])
@pytest.mark.parametrize(
    ("rows", "size", "inner"),
    [(1, 1024, 96), (7, 45, 43), (40, 200, 72), (70, 328, 136), (600, 136, 200), MANY_TILES],
)
def test_a_mixture_matches_its_experts_one_by_one(device_type, dtype, gate, rows, size, inner):
    routing, held = Routing(6, 3), range(1, 6)
    logits = torch.randn(rows, 6) + torch.tensor([0, 4, -99, 0, 0, 0])  # One is crowded, and one idle.
    x, onto = torch.randn(2, rows, size).to(dtype)
    up, down = ((torch.randn(len(held), n, k) / k**0.5).to(dtype) for n, k in [(2 * inner, size), (size, inner)])
    routes = route(logits.to(device_type), routing, held)
    choices, places = routes.choices.cpu() - held.start, routes.places.cpu()
    ours = places >= 0

    hidden = stacked(up, device_type).grouped(x.to(device_type), routes.groups, gate)
    assert_close(hidden[places[ours]], expected_products(x[:, None], up, choices, gate)[ours])
    hidden[ours.sum() :] = math.nan
    results = stacked(down, device_type).grouped(hidden, routes.groups._replace(sources=None), None)
    expected = expected_products(hidden.cpu()[places], down, choices, None)
    assert_close(results[places[ours]], expected[ours])
    results[ours.sum() :] = math.nan
    total = (expected * routes.weights.cpu()[..., None]).sum(1)
    assert_close(sum_experts(results, routes), total)
    assert_close(sum_experts(results, routes, onto.to(device_type)), total + onto)


@pytest.mark.parametrize(
    ("routing", "held", "bias", "message"),
    [
        (Routing(4, 5), range(4), None, "from 1 to 4 experts, not 5"),
        (Routing(MAX_EXPERTS + 1, 2), range(4), None, "at most 512 experts"),
        (Routing(4, 2), range(2, 5), None, "no 3 experts from number 2"),
        (Routing(4, 2), range(4), 3, r"bias must have shape \[4\]"),
    ],
)
def test_bad_routing_is_refused(device_type, routing, held, bias, message):
    logits = torch.zeros(2, routing.experts, device=device_type)
    with pytest.raises(RuntimeError, match=message):
        route(logits, routing, held, bias=bias and logits.new_zeros(bias))


@pytest.mark.parametrize(("table", "message"), [("tiles", r"tiles\[0\] is outside"), ("sources", "outside the 2 rows")])
def test_bad_indices_are_refused_on_the_cpu(table, message):
    loader.load("cpu")
    groups = route(torch.zeros(2, 4), Routing(4, 2), range(4)).groups
    getattr(groups, table).add_(4)
    with pytest.raises(RuntimeError, match=message):
        stacked(torch.zeros(4, 8, 8), "cpu").grouped(torch.zeros(2, 8), groups, None)
