import pytest
import torch

from engine.layers.formats.packed import pack
from engine.native import ops

# Every height of tile, both sides of the switch to widened weights, and more than one block of rows.
ROWS = (*range(1, 10), 16, 17, 18, 23, 24, 97, 200)


def packed(weight):
    """The padding is NaN, which would spread if it were used."""
    padding = weight.new_full((-len(weight) % ops.PANEL, weight.shape[1]), torch.nan)
    return pack(torch.cat([weight, padding]))


def product(x, panels, bias, outputs):
    return ops.packed_linear(x, panels, bias, torch.full((len(x), outputs), torch.nan))


@pytest.mark.parametrize(
    ("inputs", "outputs"), [(1, 1), (7, 15), (64, 16), (257, 17), (130, 131), (1100, 40), (33, 777), (0, 5), (5, 0)]
)
@pytest.mark.parametrize("biased", [False, True])
def test_products_match_float64(isa, dtype, inputs, outputs, biased):
    weight, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs) if biased else None
    x = torch.randn(max(ROWS), inputs + 3)[:, :inputs]
    expected = x.double() @ weight.double().T + (bias if biased else 0)
    for rows in ROWS:
        result = product(x[:rows], packed(weight), bias, outputs)
        torch.testing.assert_close(result, expected[:rows].float(), rtol=0, atol=4e-6 * (1 + inputs**0.5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_rows_get_the_float32_result_rounded_once(isa, dtype):
    x, panels, bias = torch.randn(200, 903).to(dtype), packed(torch.randn(21, 903).to(dtype)), torch.randn(21)
    for rows in (x[:1], x):
        result = ops.packed_linear(rows, panels, bias, rows.new_empty(len(rows), 21))
        assert torch.equal(result, product(rows.float(), panels, bias, 21).to(dtype))


def test_a_row_gets_the_same_bits_in_any_batch_and_with_any_threads(isa, dtype):
    x, panels, bias = torch.randn(200, 900), packed(torch.randn(210, 900).to(dtype)), torch.randn(210)
    whole = product(x, panels, bias, 210)
    torch.set_num_threads(3)
    for rows in (1, 5, 30, 200):
        assert torch.equal(product(x[-rows:], panels, bias, 210), whole[-rows:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 2, 30])
def test_every_sixteen_bit_value_is_widened_exactly(isa, dtype, rows):
    weight = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    result = product(torch.ones(rows, 1), packed(weight), None, len(weight))
    torch.testing.assert_close(result, weight.float().T.expand(rows, -1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(2, 8).half()}, "out must have dtype Half"),
        ({"x": torch.zeros(2, 9)}, r"panels must have shape \[2, 9, 16\]"),
        ({"x": torch.zeros(8, 2).T}, "x must be dense"),
        ({"out": torch.zeros(2, 33)}, r"panels must have shape \[3, 8, 16\]"),
        ({"out": torch.zeros(3, 20)}, "out must have shape"),
        ({"out": torch.zeros(2, 21)[:, :20]}, "out must be dense"),
        ({"bias": torch.zeros(19)}, r"bias must have shape \[20\]"),
        ({"panels": torch.zeros(2, 8, 16).double()}, "must be float32, float16 or bfloat16"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    arguments = {"x": torch.zeros(2, 8), "panels": torch.zeros(2, 8, 16), "bias": None, "out": torch.zeros(2, 20)}
    with pytest.raises(RuntimeError, match=message):
        ops.packed_linear(**arguments | change)
