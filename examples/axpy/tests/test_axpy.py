"""Run these against the installed wheel."""

import pytest
import torch
from axpy import axpy

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [0, 1, 1001])
def test_it_matches_float64(device, dtype, rows):
    x, y = torch.randn(77, rows, device=device).to(dtype).T, torch.randn(rows, 77, device=device).to(dtype)
    torch.testing.assert_close(axpy(1.5, x, y), (1.5 * x.double() + y.double()).to(dtype))


def test_other_shapes_are_refused(device):
    with pytest.raises(RuntimeError, match="one shape"):
        axpy(1.0, torch.ones(2, device=device), torch.ones(3, device=device))


def test_it_has_gradients_and_torch_compile_takes_it_whole(device):
    x, y = (torch.randn(9, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(axpy, (1.5, x, y))
    torch.library.opcheck(torch.ops.axpy.axpy, (1.5, x, y))
    compiled = torch.compile(lambda x, y: axpy(1.5, x.sin(), y), fullgraph=True)
    torch.testing.assert_close(compiled(x, y), 1.5 * x.sin() + y)


@needs_gpu
def test_it_runs_on_the_current_stream():
    x, graph = torch.ones(9, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which records only its own stream
        out = axpy(2.0, x, x)
    x.fill_(5)
    graph.replay()
    assert out.tolist() == [15] * 9
