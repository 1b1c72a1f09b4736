"""The GPU's product whose rows do not depend on each other."""

import pytest
import torch
import torch.nn.functional as F
from overlap import assert_same_in_a_graph

from engine.native import loader, ops

pytestmark = pytest.mark.gpu

# Both sides of each change of tiling.
ROWS = (1, 7, 9, 16, 17, 33, 64, 65, 128, 129, 256, 300, 513, 1100, 2500)


@pytest.fixture(autouse=True)
def _kernels():
    loader.load("cuda")
    torch.cuda.manual_seed(0)


@pytest.mark.parametrize(
    ("outputs", "inputs"), [(1, 8), (131, 576), (46, 131), (1008, 200), (4096, 1088), (20018, 320)]
)
@pytest.mark.parametrize("form", ["plain", "biased", "silu", "gelu"])
def test_a_row_is_right_and_has_the_same_bits_among_any_others(dtype, outputs, inputs, form):
    gated = form if form in ops.ACTIVATIONS else None
    outputs += outputs % 2 * bool(gated)
    x = torch.randn(max(ROWS), inputs + 8, device="cuda").to(dtype)[:, :inputs]
    weight = (torch.randn(outputs, inputs, device="cuda") / inputs**0.5).to(dtype)
    bias = torch.randn(outputs, device="cuda").to(dtype) if form == "biased" else None
    expected = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    if gated:
        expected = ops.FUNCTIONS[gated](expected[:, : outputs // 2]) * expected[:, outputs // 2 :]

    whole = ops.ordered_linear(x, weight, bias, gated=gated)

    assert (whole - expected).abs().max() < max(torch.finfo(dtype).eps, 1e-5) * expected.abs().max()
    for rows in ROWS:
        assert torch.equal(ops.ordered_linear(x[-rows:], weight, bias, gated=gated), whole[-rows:]), rows


def test_overlapping_kernels_see_the_results_before_them():
    start, weight = torch.randn(2, 2048, 2048, device="cuda", dtype=torch.bfloat16)

    def chain(between):
        x = start[:40]
        for _ in range(8):
            x = between(ops.ordered_linear(x, between(ops.rms_norm(weight, None, 2048.0)), None))
            x = between(ops.rms_norm(between(ops.ordered_linear(x, weight, None)), None, 1e-5))
        return x

    assert_same_in_a_graph(chain)


def test_what_it_would_ignore_is_refused():
    x = torch.zeros(8, 16, device="cuda")
    with pytest.raises(RuntimeError, match="takes no bias"):
        ops.ordered_linear(x, x, x[0, :8], gated="silu")
    with pytest.raises(RuntimeError, match="must be dense"):
        ops.ordered_linear(x[:, :8], x[:, :8], None)
