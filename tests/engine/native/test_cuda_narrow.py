"""Quantised matrices on a GPU, against float64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from engine.layers.formats.narrow_cuda import cuda_matrix
from engine.layers.formats.quantised import Quantised
from engine.native import loader
from engine.native.cuda_narrow import CODES, NarrowWeights, arrange, round_to_fp8, widen_matrix, widening_linear
from engine.native.experts import Gate, PairedGate, Routing, route

pytestmark = pytest.mark.gpu

FORMS = ["fp8", "int8", "int4", "int8-zeros", "int4-zeros"]
SIXTEEN_BITS = [torch.float16, torch.bfloat16]
# Both sides of every tile's height, and of the last height that is not left to torch.
ROWS = (1, 2, 3, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 300, 512, 513)


@pytest.fixture(autouse=True)
def _kernels():
    loader.load("cuda")
    torch.cuda.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, device="cuda")


def quantised(form, outputs, inputs, group):
    bits, groups = 4 if "4" in form else 8, (outputs, inputs // group)
    codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8, device="cuda")
    return Quantised(
        (randn(outputs, inputs) * 70).clamp(-448, 448).to(torch.float8_e4m3fn) if form == "fp8" else codes,
        (randn(*groups) / 2**bits / inputs**0.5).bfloat16(),
        torch.randint(2**bits, groups, dtype=torch.uint8, device="cuda") if "zeros" in form else None,
        bits,
    )


def assert_near(result, expected, share):
    assert (result.double() - expected).abs().max() < share * expected.abs().max()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("outputs", "inputs", "group"), [(1, 32, 32), (131, 576, 64), (48, 672, 96), (4112, 9248, 9248), (20016, 1280, 128)]
)
def test_products_are_those_of_the_dense_weights(form, dtype, outputs, inputs, group):
    weights = quantised(form, outputs, inputs, group)
    matrix, x = cuda_matrix(weights, dtype), randn(max(ROWS), inputs + 8).to(dtype)[:, :inputs]
    matrix.bias = randn(outputs).to(dtype) / 8
    expected, share = x.double() @ weights.dense().double().T + matrix.bias, max(2 * torch.finfo(dtype).eps, 1e-5)
    for rows in ROWS:
        assert (matrix(x[:rows]).double() - expected[:rows]).abs().max() < share * expected.abs().max(), rows
        if outputs % 2 == 0:
            gate, up = expected[:rows].chunk(2, 1)
            assert_near(matrix.gated(x[:rows], "silu"), F.silu(gate) * up, 2 * share)


@pytest.mark.parametrize("form", FORMS)
def test_an_invariant_matrix_gives_a_row_the_same_bits_among_any_others(form, dtype):
    weights = replace(quantised(form, 400, 1376, 1376), rounds_inputs=True)
    matrix, x = cuda_matrix(weights, dtype, invariant=True), randn(max(ROWS), 1376).to(dtype)
    whole, gated = matrix(x), matrix.gated(x, "silu")
    assert_near(whole, x.double() @ weights.dense().double().T, max(2 * torch.finfo(dtype).eps, 1e-5))
    for rows in ROWS:
        assert torch.equal(matrix(x[-rows:]), whole[-rows:]), rows
        assert torch.equal(matrix.gated(x[-rows:], "silu"), gated[-rows:]), rows


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("outputs", "inputs", "group"), [(22, 32, 32), (48, 672, 96), (400, 1280, 128)])
def test_grouped_products_are_those_of_each_experts_dense_weights(form, dtype, outputs, inputs, group):
    weights, held = quantised(form, 5 * outputs, inputs, group), range(1, 6)
    matrix, share = cuda_matrix(weights, dtype), max(2 * torch.finfo(dtype).eps, 1e-5)
    for rows in (1, 2, 7, 16, 40, 300):
        x, routes = randn(rows, inputs).to(dtype), route(randn(rows, 6), Routing(6, 3), held)
        row, choice = (routes.places >= 0).nonzero().unbind(1)
        places, experts = routes.places[row, choice], routes.choices[row, choice] - held.start
        expected = (x.double() @ weights.dense().double().T).view(rows, 5, outputs)[row, experts]
        assert_near(matrix.grouped(x, routes.groups, None)[places], expected, share)
        gates, others = expected.chunk(2, 1)
        for gate in (Gate("silu"), Gate("silu", 0.2)):
            gated = F.silu(gates.clamp(max=gate.limit)) * others.clamp(-gate.limit, gate.limit)
            assert_near(matrix.grouped(x, routes.groups, gate)[places], gated, 3 * share)
        bias = randn(5, outputs).to(dtype) / 8
        expected += bias[experts]
        assert_near(matrix.grouped_with_bias(x, routes.groups, bias, None)[places], expected, 2 * share)
        gates, others = expected[:, ::2].clamp(max=0.3), expected[:, 1::2].clamp(-0.3, 0.3)
        paired = matrix.grouped_with_bias(x, routes.groups, bias, PairedGate(1.7, 0.3))[places]
        assert_near(paired, gates * (1.7 * gates).sigmoid() * (others + 1), 4 * share)


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
@pytest.mark.parametrize("code", CODES)
def test_every_code_has_its_value_in_every_place(code, dtype):
    bits = int(code[-1])
    codes = (torch.arange(256)[:, None] + torch.arange(64)).remainder(2**bits).to(torch.uint8)
    if code == "fp8":
        codes[codes & 127 == 127] = 0  # NaN.
        values = codes.view(torch.float8_e4m3fn).float()
    elif code == "fp4":
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[(codes & 7).long()] * torch.where(codes < 8, 1, -1)
    else:
        values = codes.float() - 2 ** (bits - 1)
    scales, row_scales = torch.full((2, 256), 0.5, dtype=dtype).cuda(), torch.full((256,), 2.0).cuda()
    weights = NarrowWeights(CODES.index(code), arrange(codes, bits).cuda(), scales, None, row_scales)
    torch.cuda.synchronize()
    assert torch.equal(widen_matrix(weights).float().cpu(), values)
    assert torch.equal(widening_linear(torch.eye(64, dtype=dtype).cuda(), weights, None).T.float().cpu(), values)


@pytest.mark.parametrize("size", [1e-7, 1e3])
def test_scales_beyond_float16_keep_their_digits(size):
    weights = quantised("int4", 32, 256, 32)
    weights, x = replace(weights, scales=weights.scales.float() * size), (randn(4, 256) / size**0.5).half()
    assert_near(cuda_matrix(weights, torch.float16)(x), x.double() @ weights.dense().double().T, 2e-3)


@pytest.mark.parametrize("form", FORMS)
def test_some_outputs_and_looked_up_rows_are_those_of_the_whole(form):
    weights, x = quantised(form, 100, 128, 32), randn(5, 128).bfloat16()
    matrix = cuda_matrix(weights, torch.bfloat16)
    matrix.bias = randn(100).bfloat16()
    for span in (slice(0, 16), slice(16, 100), slice(3, 70), slice(99, None)):
        assert_near(matrix.outputs(span)(x), matrix(x)[:, span].double(), 0.01)
    indices = torch.tensor([99, 0, 7, 7, 50], device="cuda")
    assert torch.equal(matrix.lookup(indices), weights.dense()[indices].bfloat16())
    assert matrix.nbytes < 100 * 128 * (weights.bits + 2) / 8


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
def test_rows_round_to_fp8_as_torch_rounds_them(dtype):
    x = (randn(7, 4144) * 10.0 ** torch.arange(-3, 4, device="cuda")[:, None]).to(dtype)
    x[:, 0] = x.abs().amax(1).float().log2().ceil().exp2() * 1.75  # 448 times a power of two, so the scale is exact.
    codes, scales = round_to_fp8(x)
    assert torch.equal(scales[:, 0], x[:, 0].float() / 448)
    assert torch.equal(codes.view(torch.uint8), arrange((x.float() / scales).to(codes.dtype).view(torch.uint8), 8))


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
@pytest.mark.parametrize("biased", [False, True])
def test_inputs_are_rounded_to_fp8_only_where_the_scheme_and_the_gpu_allow(monkeypatch, dtype, biased):
    weights, x = quantised("fp8", 256, 1024, 1024), randn(600, 1024).to(dtype)
    bias = randn(256).to(dtype) / 8 if biased else None
    expected = x.double() @ weights.dense().double().T + (bias if biased else 0)

    def error(*, rounds_inputs):
        matrix = cuda_matrix(replace(weights, rounds_inputs=rounds_inputs), dtype)
        matrix.bias = bias
        return (matrix(x) - expected).norm() / expected.norm()

    assert error(rounds_inputs=False) < 0.004
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() >= (8, 9):
        assert 0.01 < error(rounds_inputs=True) < 0.04
    else:
        assert error(rounds_inputs=True) < 0.004
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    assert error(rounds_inputs=True) < 0.004


@pytest.mark.parametrize("form", ["fp8", "int4"])
@pytest.mark.parametrize("rows", [4, 100, 600])
def test_what_is_not_finite_stays_in_its_own_row(form, rows):
    matrix = cuda_matrix(replace(quantised(form, 64, 96, 96), rounds_inputs=True), torch.bfloat16)
    x = randn(rows, 96).bfloat16()
    clean = matrix(x)
    x[0], x[1, 5], x[2, 90] = 0, torch.nan, -torch.inf
    result = matrix(x)
    assert not result[0].any()
    assert not result[1:3].isfinite().any()
    assert torch.equal(result[3:], clean[3:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w: (x.float(), w), "scales"),
        (lambda x, w: (x[:, :32], w), "x"),
        (lambda x, w: (F.pad(x, (1, 0))[:, 1:], w), "16-byte"),
        (lambda x, w: (x, w._replace(code=9)), "no code number 9"),
        (lambda x, w: (x, w._replace(scales=w.scales.repeat(2, 1))), "groups of a multiple of 32"),
        (lambda x, w: (x, w._replace(row_scales=w.row_scales[1:])), "row_scales"),
        (lambda x, w: (x, w._replace(code=CODES.index("fp4"))), "only integer codes"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    weights = cuda_matrix(quantised("int4-zeros", 16, 64, 32), torch.bfloat16)._weights
    with pytest.raises(RuntimeError, match=message):
        widening_linear(*change(randn(2, 64).bfloat16(), weights), None)
