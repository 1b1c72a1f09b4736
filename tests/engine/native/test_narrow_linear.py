"""Matrices whose weights share words: bfloat16 in pairs, and every quantised form."""

import os
from dataclasses import replace

import pytest
import torch

from engine.layers.arena import Arena
from engine.layers.formats.narrow_cpu import cpu_matrix
from engine.layers.formats.packed import NarrowLinear, pack, packed_matrix
from engine.layers.formats.quantised import Quantised
from engine.native import ops
from engine.native.recording import Recording

# Every height of tile, both sides of one and two of AMX's, and more than one block of rows.
ROWS = (*range(1, 10), 16, 17, 33, 200)
FORMS = ["fp8", "fp4", "int8", "int4", "int8-zeros", "int4-zeros", "int8-rounding", "int4-rounding"]


def quantised(form, outputs, inputs, group, scale_type=torch.bfloat16):
    bits, groups = 4 if "4" in form else 8, (outputs, inputs // group)
    codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)
    return Quantised(
        (torch.randn(outputs, inputs) * 70).clamp(-448, 448).to(torch.float8_e4m3fn) if form == "fp8" else codes,
        (torch.randn(groups) / 2**bits).to(scale_type),
        torch.randint(2**bits, groups, dtype=torch.uint8) if "zeros" in form else None,
        bits,
        rounds_inputs="rounding" in form or form.startswith("fp"),
        is_fp4=form == "fp4",
    )


def matrix_of(weights, dtype=torch.float32):
    return cpu_matrix(weights, dtype, Arena(), transient=False)


def any_matrix(form, outputs, inputs, dtype):
    """With its weights."""
    if form == "bfloat16":
        padded = torch.randn(outputs + -outputs % ops.PANEL, inputs).bfloat16()
        pairs = ops.Narrow(pack(padded.clone().view(torch.int32)), "bfloat16")
        return NarrowLinear(pairs, range(outputs), dtype), padded[:outputs].float()
    weights = quantised(form, outputs, inputs, 64)
    return matrix_of(weights, dtype), weights.dense()


def whole_numbers(rows, inputs):
    """Inputs that 8 bits hold exactly, with a scale for each 64. No pair adds up to more than the largest."""
    x = torch.randint(-63, 64, (rows, inputs)).float()
    x[:, 0::32], x[:, 1::32] = 127, 0
    return x * 2.0 ** torch.randint(-9, -5, (rows, inputs // 64 + 1)).repeat_interleave(64, 1)[:, :inputs]


@pytest.mark.parametrize("form", FORMS)
def test_float32_products_are_those_of_the_dense_weights(product_isa, form):
    for outputs, inputs, group, scale_type in [
        (1, 32, 32, torch.float32),
        (131, 576, 64, torch.float16),
        (17, 672, 96, torch.bfloat16),
        (40, 1216, 1216, torch.float64),
        (20, 3072, 128, torch.float32),
    ]:
        weights = quantised(form, outputs, inputs, group, scale_type)
        matrix = matrix_of(weights)
        matrix.bias = torch.randn(outputs)
        x = (whole_numbers if "rounding" in form else torch.randn)(max(ROWS), inputs + 3)[:, :inputs]
        expected = (x.double() @ weights.dense().double().T + matrix.bias).float()
        for rows in ROWS:
            assert (matrix(x[:rows]) - expected[:rows]).abs().max() < 3e-6 * expected.abs().max(), (inputs, rows)


@pytest.mark.parametrize("form", ["bfloat16", *FORMS])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_products_are_rounded_once(product_isa, form, dtype):
    matrix, weights = any_matrix(form, 37, 2880, dtype)
    matrix.bias, x = torch.randn(37), whole_numbers(max(ROWS), 2880).to(dtype)
    if dtype == torch.bfloat16 and ops.has_bfloat16_dots() and "rounding" not in form:
        weights = weights.bfloat16()
    expected = x.double() @ weights.double().T + matrix.bias
    for rows in ROWS:
        result = matrix(x[:rows])
        assert result.dtype == dtype
        torch.testing.assert_close(result.double(), expected[:rows], rtol=torch.finfo(dtype).eps / 2, atol=1e-4)


@pytest.mark.parametrize("form", ["int8-rounding", "int4-rounding"])
def test_an_outlier_coarsens_only_its_own_block_of_inputs(product_isa, form):
    weights, x = quantised(form, 48, 256, 64), torch.randn(20, 256)
    weights.scales[:, 1], x[:, 70] = 0, 1e4
    expected = x @ weights.dense().T
    assert 1e-3 < (matrix_of(weights)(x) - expected).norm() / expected.norm() < 1e-2


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("pair", [(1, 1), (-1, -1), (1, -1), (1, 0)])
def test_the_largest_codes_and_inputs_do_not_overflow(product_isa, bits, pair):
    top = 2**bits - 1
    codes = torch.tensor([[0, 0], [top, top], [top, 0], [0, top]], dtype=torch.uint8).repeat(1, 64)
    weights, x = Quantised(codes, torch.ones(4, 1), None, bits, rounds_inputs=True), torch.tensor(pair).repeat(16, 64)
    for rows in (x[:1].float(), x.float()):
        torch.testing.assert_close(matrix_of(weights)(rows), rows @ weights.dense().T, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("rows", [4, 20])
def test_rounding_keeps_zeros_and_what_is_not_finite_in_their_own_rows(product_isa, rows):
    matrix, x = matrix_of(quantised("int8-rounding", 20, 128, 64)), torch.randn(rows, 128)
    clean = matrix(x)
    x[0], x[1, 5], x[2, 100] = 0, torch.nan, -torch.inf
    result = matrix(x)
    assert not result[0].any()
    assert not result[1:3].isfinite().any()
    assert torch.equal(result[3:], clean[3:])


@pytest.mark.parametrize("form", ["bfloat16", "fp8", "int4-zeros", "int8-rounding", "int4-rounding"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_gets_the_same_bits_in_any_batch_and_with_any_threads(product_isa, form, dtype):
    matrix, x = any_matrix(form, 110, 3008, dtype)[0], torch.randn(200, 3008).to(dtype)
    whole = matrix(x)
    torch.set_num_threads(3)
    for rows in (1, 5, 12, 30, 200):
        assert torch.equal(matrix(x[-rows:]), whole[-rows:])


def test_every_finite_fp8_value_is_widened_exactly(product_isa):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    weights = Quantised(codes.expand(32, -1).T.to(torch.float8_e4m3fn).contiguous(), torch.ones(256, 1), None, 8)
    assert torch.equal(matrix_of(weights)(torch.eye(32)), codes.expand(32, -1))


@pytest.mark.parametrize("form", ["bfloat16", *FORMS])
def test_rows_are_looked_up_exactly(isa, form, dtype):
    matrix, weights = any_matrix(form, 37, 576, dtype)
    indices = torch.tensor([36, 0, 17, 17, 31])
    assert torch.equal(matrix.lookup(indices), weights[indices].to(dtype))


@pytest.mark.parametrize("form", ["bfloat16", "int4-zeros", "int8-rounding"])
@pytest.mark.parametrize("span", [slice(24), slice(24, None), slice(17, 18), slice(41, None)])
def test_some_of_the_outputs_may_start_and_end_inside_a_panel(form, span):
    matrix, x = any_matrix(form, 41, 128, torch.bfloat16)[0], torch.randn(3, 128).bfloat16()
    matrix.bias = torch.randn(41)
    assert torch.equal(matrix.outputs(span)(x), matrix(x)[:, span])


@pytest.mark.parametrize(
    ("form", "bits"), [("fp8", 8.25), ("fp4", 4.25), ("int8", 8.25), ("int4", 4.25), ("int4-zeros", 4.5)]
)
def test_weights_stay_narrow(form, bits):
    assert matrix_of(quantised(form, 40, 128, 64)).nbytes * 8 == 40 * 128 * bits


@pytest.mark.parametrize("inputs", [64, 72])
def test_bfloat16_is_paired_only_where_dot_products_can_take_it(product_isa, inputs):
    weights, x = torch.randint(-4, 4, (16, inputs)).bfloat16(), torch.randint(-2, 2, (3, inputs)).bfloat16()
    matrix = packed_matrix(weights.clone(), 16, torch.bfloat16, None)
    assert isinstance(matrix, NarrowLinear) == (product_isa in ("amx", "avx512_bf16") and inputs == 64)
    assert torch.equal(matrix(x).float(), x.float() @ weights.float().T)


def test_inputs_are_not_rounded_beside_zero_points():
    weights, x = quantised("int4-zeros", 16, 64, 32), torch.randn(2, 64)
    assert torch.equal(matrix_of(replace(weights, rounds_inputs=True))(x), matrix_of(weights)(x))


def test_a_lookup_and_a_gated_product_replay_as_one_call(dtype):
    matrix = cpu_matrix(quantised("int4-rounding", 64, 64, 32), dtype, Arena(), transient=True)
    indices = torch.tensor([1, 2], dtype=torch.int32)
    recording = Recording(lambda: [matrix.gated(matrix.lookup(indices), "silu")])
    indices += 40
    replayed = recording.replay()[0].clone()
    assert len(recording._steps) == 1
    assert torch.equal(replayed, matrix.gated(matrix.lookup(indices), "silu"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_may_use_the_best_instructions():
    torch.set_num_threads(1)
    matrix, x = any_matrix("bfloat16", 16, 64, torch.bfloat16)[0], torch.randn(2, 64).bfloat16()
    expected = matrix(x)
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if torch.equal(matrix(x), expected) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


GOOD = ops.Narrow(torch.zeros(2, 8, 16, dtype=torch.int32), "int4", torch.ones(2, 2, 16))
ZEROS = torch.zeros(2, 2, 16).bfloat16()


@pytest.mark.parametrize(
    ("inputs", "change", "message"),
    [
        (48, {}, "a positive multiple of 32, not 48"),
        (64, {"coding": "int8"}, r"words must have shape \[2, 16, 16\]"),
        (64, {"scales": None}, "every coding but bfloat16 has scales"),
        (64, {"scales": torch.ones(2, 4, 16)}, "do not make 4 groups of a multiple of 32"),
        (64, {"scales": torch.ones(1, 2, 16)}, "scales must have shape"),
        (64, {"zeros": ZEROS.float()}, "zeros must have dtype BFloat16"),
        (64, {"zeros": ZEROS}, "rounds_inputs needs integers without zeros"),
        (32, {"coding": "fp8", "zeros": ZEROS}, "only integers have zeros"),
    ],
)
def test_bad_arguments_are_refused(inputs, change, message):
    with pytest.raises(RuntimeError, match=message):
        ops.narrow_linear(torch.zeros(2, inputs), GOOD._replace(**change), None, torch.zeros(2, 20), rounds_inputs=True)


@pytest.mark.parametrize("index", [-1, 32])
def test_a_row_outside_the_panels_is_refused(index):
    with pytest.raises(RuntimeError, match=f"is {index}, outside the 32 rows"):
        ops.narrow_lookup(torch.tensor([index], dtype=torch.int32), GOOD, torch.zeros(1, 64))
