"""Every operator but attention, against float64."""

import math

import pytest
import torch
from overlap import assert_same_in_a_graph
from torch.nn import functional

from engine.native import loader, ops

ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}

# Columns before and after a view in its buffer: dense, strided, and off the 16-byte grid.
MARGINS = pytest.mark.parametrize("margin", [0, 8, 3])


def rows(shape, dtype, device, margin=0, spread=1.0):
    buffer = (spread * torch.randn(shape[0], math.prod(shape[1:]) + 2 * margin)).to(device, dtype)
    return buffer[:, margin : buffer.shape[1] - margin].unflatten(1, shape[1:])


def exact(tensor):
    return tensor.to("cpu", torch.float64, copy=True)


def assert_rounded(actual, expected, atol=4e-6):
    """Allows float32 arithmetic and one rounding to the nearest, but no second rounding or truncation."""
    rtol = torch.finfo(actual.dtype).eps / 2 + 4e-6
    torch.testing.assert_close(exact(actual), expected, rtol=rtol, atol=atol)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def indices(values, device):
    return torch.as_tensor(values, dtype=torch.int32).to(device)


def rotated(x, positions, cos_sin):
    cos, sin = exact(cos_sin)[positions.cpu().long(), None].chunk(2, -1)
    low, high = exact(x).chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def rotation(tokens, head_size, device):
    angles = 7 * torch.rand(90, head_size // 2)
    return indices(torch.randint(90, (tokens,)), device), torch.cat([angles.cos(), angles.sin()], -1).to(device)


NORMS = [((1, 576), 0), ((70, 4096), 8), ((5, 1), 0), ((3, 100), 3), ((9, 3, 64), 8), ((5, 7, 20), 0), ((2, 40_000), 8)]


@pytest.mark.parametrize(("shape", "margin"), NORMS, ids=str)
@pytest.mark.parametrize("form", ["bare", "weighted", "residual"])
@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_norms(kind, form, shape, margin, dtype, device):
    x = rows(shape, dtype, device, margin, spread=3).add_(1)
    weight, bias = (None, None) if form == "bare" else rows((2, shape[-1]), dtype, device)
    residual = rows(shape, dtype, device, 2 * margin) if form == "residual" else None
    offset, eps, before = float(form == "residual"), 0.1, x.clone()
    total = before if residual is None else x + residual

    if kind == "rms":
        out = ops.rms_norm(x, weight, eps, offset=offset, residual=residual)
        expected = functional.rms_norm(
            exact(total), shape[-1:], None if weight is None else exact(weight) + offset, eps
        )
    else:
        out = ops.layer_norm(x, weight, bias, eps, residual=residual)
        affine = (None if tensor is None else exact(tensor) for tensor in (weight, bias))
        expected = functional.layer_norm(exact(total), shape[-1:], *affine, eps)

    assert out.is_contiguous()
    assert_rounded(out, expected)
    assert torch.equal(x, before)
    assert residual is None or torch.equal(residual, total)


@pytest.mark.parametrize("shape", [(7, 3840), (3, 99), (2, 20_000)], ids=str)
def test_two_norms_in_one_kernel_give_the_bits_of_two_kernels(shape, dtype, device):
    x, residual = rows(shape, dtype, device, spread=3), rows(shape, dtype, device)
    (first, weight), other = rows((2, shape[-1]), dtype, device), residual.clone()
    expected = ops.rms_norm(ops.rms_norm(x, first, 0.1, offset=1), weight, 0.1, offset=1, residual=other)
    out = ops.rms_norm(x, weight, 0.1, offset=1, residual=residual, first=first)
    assert torch.equal(out, expected)
    assert torch.equal(residual, other)


def test_layer_norm_keeps_its_precision_far_from_zero(device):
    x = rows((4, 768), torch.float32, device) + 1000
    assert_rounded(ops.layer_norm(x, None, None, 1e-5), functional.layer_norm(exact(x), (768,)), atol=2e-3)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_is_widened_and_rounded_as_torch_does(half, device):
    values = torch.arange(-(2**15), 2**15).short().view(half).view(-1, 64).to(device)
    for other in (torch.zeros_like(values), values.roll(5, 0), values.roll(1, 1)):
        residual = values.clone()
        ops.rms_norm(other, None, 1e-6, residual=residual)
        assert_same(residual, values + other)


@pytest.mark.parametrize(("shape", "margin"), [((1, 2), 0), ((3, 74), 3), ((5, 128), 3), ((40, 3072), 8)], ids=str)
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_gated_activation(kind, shape, margin, dtype, device):
    x = rows(shape, dtype, device, margin, spread=3)
    gate, value = exact(x).chunk(2, -1)
    assert_rounded(ops.gated_activation(x, kind), ACTIVATIONS[kind](gate) * value, atol=1e-5)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_gating_into_a_buffer_gives_the_same_bits_and_needs_one_that_fits(kind, isa, dtype):
    x = rows((5, 54), dtype, "cpu", 3)
    assert torch.equal(ops.gate_into(x, kind, x.new_full((5, 27), math.nan)), ops.gated_activation(x, kind))
    for shape in ((4, 27), (5, 26)):
        with pytest.raises(RuntimeError, match="x must have shape"):
            ops.gate_into(x, kind, x.new_empty(shape))


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_gated_activation_saturates_and_passes_nan_on(kind, dtype, device):
    gate = torch.tensor([[-6e4, -200, -90, 0, 90, 200, 6e4, math.nan]], dtype=dtype, device=device)
    out = ops.gated_activation(torch.cat([gate, torch.ones_like(gate)], -1), kind)
    torch.testing.assert_close(out, gate.clamp(min=0), equal_nan=True)


@MARGINS
@pytest.mark.parametrize("shape", [(1, 1, 2), (7, 3, 24), (150, 9, 64), (3, 40, 512)], ids=str)
def test_rope(shape, margin, dtype, device):
    x = rows(shape, dtype, device, margin)
    positions, cos_sin = rotation(shape[0], shape[2], device)
    expected = rotated(x, positions, cos_sin)
    ops.rope(x, positions, cos_sin)
    assert_rounded(x, expected)


@MARGINS
@pytest.mark.parametrize(("tokens", "kv_heads", "head_size", "block_size"), [(5, 3, 24, 16), (90, 2, 128, 64)])
@pytest.mark.parametrize("fused", [False, True], ids=["write_kv", "rope_write_kv"])
def test_cache_writes_touch_only_their_slots(fused, tokens, kv_heads, head_size, block_size, margin, dtype, device):
    qkv = rows((tokens, 5 * kv_heads, head_size), dtype, device, margin)
    q, k, v = qkv.split([3 * kv_heads, kv_heads, kv_heads], 1)
    pool = rows((4, 2, block_size, kv_heads, head_size), dtype, device)
    slots = torch.randperm(4 * block_size)[:tokens]
    slots[1::4] = -1
    positions, cos_sin = rotation(tokens, head_size, device)
    new_q, new_k = (rotated(x, positions, cos_sin) if fused else exact(x) for x in (q, k))
    expected, kept = exact(pool), slots >= 0
    expected[slots[kept] // block_size, :, slots[kept] % block_size] = torch.stack([new_k, exact(v)], 1)[kept]

    if fused:
        ops.rope_write_kv(q, k, v, positions, cos_sin, pool[:, 0], pool[:, 1], indices(slots, device))
    else:
        ops.write_kv(k, v, pool[:, 0], pool[:, 1], indices(slots, device))

    assert_rounded(pool, expected)
    assert_rounded(q, new_q)


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", ops.NORMED_HEADS)
def test_heads_normalised_as_they_turn_have_the_bits_of_separate_norms(head_size, dtype):
    loader.load("cuda")
    q, k, v = rows((30, 5, head_size), dtype, "cuda", spread=3).split([3, 1, 1], 1)
    weights, pools = rows((2, head_size), dtype, "cuda"), q.new_zeros((2, 2, 2, 16, 1, head_size))
    turns, slots = rotation(30, head_size, "cuda"), indices(torch.arange(30), "cuda")
    normed = [ops.rms_norm(x, weight, 0.1, offset=1) for x, weight in zip((q, k), weights, strict=True)]
    ops.rope_write_kv(*normed, v, *turns, *pools[0], slots)
    ops.rope_write_kv(q, k, v, *turns, *pools[1], slots, norms=(*weights, 0.1, 1))
    assert torch.equal(q, normed[0])
    assert torch.equal(*pools)


@pytest.mark.parametrize("elements", [5, 4096])
@pytest.mark.parametrize("layout", ["slab-major", "block-major"])
def test_copy_blocks(layout, elements, dtype, device_type):
    pool = rows((6, 6, elements), dtype, device_type)
    pool = pool if layout == "slab-major" else pool.transpose(0, 1)
    expected = pool[:, [5, 1, 1, 1, 4, 5]]
    ops.copy_blocks(pool, indices([[1, 2], [5, 0], [1, 3]], device_type))
    assert torch.equal(pool, expected)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
class TestSkinnyLinear:
    @pytest.fixture(autouse=True)
    def _load(self):
        loader.load("cuda")

    @pytest.mark.parametrize(
        "shape", [(1, 8, 2), (3, 2880, 50), (8, 4608, 96), (9, 264, 9010), (16, 2048, 34)], ids=str
    )
    @pytest.mark.parametrize("gated", [None, *ACTIVATIONS])
    @pytest.mark.parametrize("biased", [False, True])
    def test_matches_the_reference(self, biased, gated, shape, half):
        tokens, inputs, outputs = shape
        x, weight = rows((tokens, inputs), half, "cuda", 8), rows((outputs, inputs), half, "cuda", 16, inputs**-0.5)
        bias = rows((1, outputs), half, "cuda")[0] if biased else None
        expected = exact(x) @ exact(weight).T + (exact(bias) if biased else 0)
        if gated:
            expected = ACTIVATIONS[gated](expected[:, : outputs // 2]) * expected[:, outputs // 2 :]
        assert ops.prefers_skinny(x, weight)
        assert_rounded(ops.skinny_linear(x, weight, bias, gated=gated), expected, atol=5e-5)

    @pytest.mark.parametrize(
        ("shape", "margin", "message"),
        [((17, 128), 0, "at most 16 rows"), ((1, 60), 4, "multiple of 8"), ((2, 128), 4, "16-byte boundaries")],
    )
    def test_what_it_refuses_is_not_preferred(self, shape, margin, message, half):
        x, weight = rows(shape, half, "cuda", margin), rows((4, shape[1]), half, "cuda")
        assert not ops.prefers_skinny(x, weight)
        with pytest.raises(RuntimeError, match=message):
            ops.skinny_linear(x, weight, None)

    def test_overlapping_kernels_see_the_results_before_them(self, half):
        """Each kernel starts before the last has ended, and reads what that one wrote, even as its weights."""
        start, weight = rows((16, 2048), half, "cuda"), rows((4096, 2048), half, "cuda", spread=2048**-0.5)

        def chain(between):
            x, residual = start, start.clone()
            for _ in range(8):
                x = between(ops.rms_norm(x, None, 1e-5, residual=residual))
                x = between(ops.skinny_linear(x, between(ops.rms_norm(weight, None, 2048.0)), None))
                x = between(ops.gated_activation(x, "gelu"))
            return x

        assert_same_in_a_graph(chain)


def test_zero_rows_are_a_no_op(device_type):
    x, cache = rows((0, 2, 16), torch.float32, device_type), rows((1, 16, 2, 16), torch.float32, device_type)
    none, before = indices([], device_type), cache.clone()
    cos_sin = rotation(0, 16, device_type)[1]
    ops.rope(x, none, cos_sin)
    ops.write_kv(x, x, cache, cache, none)
    ops.rope_write_kv(x, x, x, none, cos_sin, cache, cache, none)
    ops.copy_blocks(cache.flatten(2), none.view(0, 2))
    batch = none.view(0, 4), indices([0], device_type), none
    assert ops.paged_attention(x, cache, cache, *batch, num_decodes=0, max_query_len=0, scale=1).shape == x.shape
    assert ops.rms_norm(x, None, 1e-6).shape == ops.layer_norm(x, None, None, 1e-6).shape == x.shape
    assert ops.gated_activation(x.flatten(1), "silu").shape == (0, 16)
    assert torch.equal(cache, before)
