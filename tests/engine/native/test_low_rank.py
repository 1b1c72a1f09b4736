import pytest
import torch

from engine.native.low_rank import add_low_rank

RANKS = torch.tensor([[16, 16, 16], [3, 0, 8], [40, 17, 1], [0, 0, 0], [5, 5, 5], [32, 32, 32]], dtype=torch.int32)
MAX_RANK = 40


def problem(slots, inputs, sizes, dtype):
    """Whatever must not be read is NaN, and all that may have a stride has one. Returns the float64 result too."""
    ranks, width = RANKS[:, : len(sizes)], sum(sizes)
    x, y = torch.randn(len(slots), inputs + 8).to(dtype), torch.randn(len(slots), width + 8).to(dtype)
    down = torch.full((len(ranks), len(sizes) + 1, MAX_RANK, inputs), torch.nan, dtype=dtype)
    up = torch.full((len(ranks), MAX_RANK, width + 8), torch.nan, dtype=dtype)
    expected = y.double()
    for slot in set(slots.tolist()) - {-1}:
        for part, rank in enumerate(ranks[slot].tolist()):
            columns = slice(sum(sizes[:part]), sum(sizes[: part + 1]))
            down[slot, part, :rank] = first = (torch.randn(rank, inputs) / inputs**0.5).to(dtype)
            up[slot, :rank, columns] = second = (torch.randn(rank, sizes[part]) / max(1, rank) ** 0.5).to(dtype)
            expected[slots == slot, columns] += x[slots == slot, :inputs].double() @ first.double().T @ second.double()
    x[slots < 0] = torch.nan
    return (y, x, slots.int(), down, up, RANKS), expected


def run(y, x, slots, down, up, ranks, sizes):
    width, parts = sum(sizes), len(sizes)
    add_low_rank(y[:, :width], x[:, :-8], slots, down[:, :parts], up[:, :, :width], ranks[:, :parts], sizes)
    return y


def assert_close(result, expected):
    tolerance = max(1e-5, 4 * torch.finfo(result.dtype).eps)
    torch.testing.assert_close(result.cpu().double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("inputs", "sizes"), [(1, [1]), (131, [33, 7, 70]), (8, [8]), (200, [264, 0, 72]), (1160, [64, 520])], ids=str
)
def test_terms_match_float64(device, dtype, inputs, sizes):
    mixed = torch.randint(-1, len(RANKS), (41,))
    for slots in (torch.tensor([2]), mixed, mixed.sort().values):
        operands, expected = problem(slots, inputs, sizes, dtype)
        assert_close(run(*(each.to(device) for each in operands), sizes), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "inputs"), [(1, 20_000), (16, 4096), (256, 4096), (5000, 2056)])
def test_large_terms_match_float64(rows, inputs):
    from engine.native import loader

    loader.load("cuda")
    sizes = [1024, 264, 264]
    operands, expected = problem(torch.randint(0, len(RANKS), (rows,)), inputs, sizes, torch.bfloat16)
    assert_close(run(*(each.cuda() for each in operands), sizes), expected)


def test_nan_in_an_adapter_or_a_row_stays_in_its_own_rows(device, dtype):
    slots, sizes = torch.tensor([0, 4, 0, 4, -1, 0, 0, 0, 0]), [64]
    (y, x, *rest), expected = problem(slots, 64, sizes, dtype)
    rest[1][4], x[6] = torch.inf, torch.nan
    result, sound = run(*(each.to(device) for each in (y, x, *rest)), sizes).cpu(), [0, 2, 4, 5, 7, 8]
    assert_close(result[sound], expected[sound])
    assert not result[[1, 3, 6], :64].isfinite().any()


def test_a_row_gets_the_same_bits_in_any_batch_on_the_cpu(isa):
    (y, x, slots, *weights), _ = problem(torch.full((9,), 2), 300, [100], torch.float32)
    alone = run(y[:1].clone(), x[:1], slots[:1], *weights, [100])
    assert torch.equal(run(y, x, slots, *weights, [100])[:1], alone)


@pytest.mark.gpu
def test_a_graph_follows_new_slots_and_the_kernel_before_it():
    from engine.native import loader, ops

    loader.load("cuda")
    sizes, order = [512], torch.arange(-1, 6).repeat(3)
    operands, _ = problem(order, 2048, sizes, torch.bfloat16)
    y, x, slots, *weights = (each.cuda() for each in operands)
    x.nan_to_num_(1)

    def step():
        return run(ops.rms_norm(y, None, 1e-6), ops.rms_norm(x, None, 1e-6), slots, *weights, sizes)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = [step() for _ in range(10)]
    for _ in range(20):
        slots.copy_(order[torch.randperm(len(order))])
        y.normal_()
        graph.replay()
        expected = step()
        assert all(torch.equal(each, expected) for each in replayed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sizes": [4, 4, 4, 4]}, "from 1 to 3 sizes"),
        ({"sizes": [20, -4]}, "no size -4"),
        ({"sizes": [8, 9]}, r"y must have shape \[2, 17\]"),
        ({"x": torch.zeros(2, 9)}, "down must have shape"),
        ({"up": torch.zeros(3, 5, 16)}, r"up must have shape \[3, 4, 16\]"),
        ({"down": torch.zeros(3, 2, 513, 8)}, "at most 512"),
        ({"ranks": torch.zeros(3, 2)}, "ranks must have dtype Int"),
        ({"slots": torch.zeros(3, dtype=torch.int32)}, r"slots must have shape \[2\]"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    shapes = {"y": (2, 16), "x": (2, 8), "down": (3, 2, 4, 8), "up": (3, 4, 16)}
    arguments = {name: torch.zeros(shape) for name, shape in shapes.items()}
    arguments |= {"slots": torch.zeros(2).int(), "ranks": torch.zeros(3, 2).int(), "sizes": [8, 8]}
    with pytest.raises(RuntimeError, match=message):
        add_low_rank(**arguments | change)
