import pytest
import torch

from engine.layers.formats.rounding import round_weights

SCHEMES = ["fp8", "int8", "int4"]


@pytest.fixture
def weight():
    return torch.randn(600, 576, generator=torch.Generator().manual_seed(0)) * torch.logspace(-6, 3, 600)[:, None]


@pytest.mark.parametrize(
    ("scheme", "error", "bits"), [("fp8", 0.027, 8.06), ("int8", 0.0061, 8.25), ("int4", 0.082, 4.5)]
)
def test_rows_of_any_size_are_rounded_closely_in_few_bits(weight, scheme, error, bits):
    rounded = round_weights(weight, scheme)
    assert ((rounded.dense() - weight).norm(dim=1) / weight.norm(dim=1)).mean() < error
    assert rounded.bits + 8 * rounded.scales.nbytes / weight.numel() <= bits
    assert rounded.is_fp8 or int(rounded.codes.max()) == 2**rounded.bits - 1


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_row_is_rounded_alike_in_any_matrix_and_is_left_as_it_was(weight, scheme):
    before = weight.clone()
    assert torch.equal(round_weights(weight[590:], scheme).dense(), round_weights(weight, scheme).dense()[590:])
    assert torch.equal(weight, before)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_zeros_stay_zeros_and_nan_is_not_hidden(scheme):
    weight = torch.zeros(2, 96, dtype=torch.float16)
    weight[1, 40] = torch.nan
    zeros, spoilt = round_weights(weight, scheme).dense()
    assert not zeros.any()
    assert spoilt.isnan().any()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_device_and_the_order_of_a_sum_change_no_weight(device, scheme):
    """Were a sum inexact, one group in about 12,000 would get another scale."""
    weight = torch.randn(4096, 2048, generator=torch.Generator().manual_seed(0))
    mirrored = round_weights(weight.flip(1).to(device), scheme).dense().flip(1)
    assert torch.equal(mirrored.cpu(), round_weights(weight, scheme).dense())
