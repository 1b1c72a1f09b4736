"""The operators that stand in for small ones of torch."""

import pytest
import torch

from engine.native.columns import gate_heads, pick_columns


@pytest.mark.parametrize("rows", [1, 35])
def test_columns_are_picked_from_strided_rows(device_type, dtype, rows):
    x, columns = torch.randn(rows, 90).to(device_type, dtype)[:, 3:], torch.randint(87, (300,), dtype=torch.int32)
    assert torch.equal(pick_columns(x, columns.to(device_type)).cpu(), x.cpu()[:, columns])


@pytest.mark.parametrize("size", [5, 256])
def test_each_head_is_gated_by_what_follows_its_query(device_type, dtype, size):
    x, projected = torch.randn(3, 9, size).to(dtype), (30 * torch.randn(3, 11, 2 * size)).to(dtype)
    gated = x.to(device_type, copy=True)
    gate_heads(gated, projected.to(device_type)[:, :9])
    torch.testing.assert_close(
        gated.cpu(),
        (x.double() * projected[:, :9, size:].double().sigmoid()).to(dtype),
        rtol=4 * torch.finfo(dtype).eps,
        atol=1e-6,
    )
