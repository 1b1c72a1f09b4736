"""Kernels that start before the one ahead of them has ended."""

import torch


def assert_same_in_a_graph(chain):
    """`chain(between)` passes each kernel's result through `between`, which waits for the GPU in one run of two."""
    expected = chain(lambda x: (torch.cuda.synchronize(), x)[1])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda x: x)
    graph.replay()
    assert expected.isfinite().all()
    assert torch.equal(out, expected)
