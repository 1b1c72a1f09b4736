"""Dependent launch, and the plain route that older drivers get. The driver itself says which one a graph holds."""

import ctypes
import dataclasses

import pytest
import torch
from oracle import OPTIONS, assert_greedy_match, mixed_batch
from tiny_models import FAMILIES, save_checkpoint

from engine import LLM
from engine.errors import ConfigError
from engine.installation import build_record, machine
from engine.native import loader, ops

pytestmark = pytest.mark.gpu

ORDINARY, PROGRAMMATIC = 0, 1  # CUgraphDependencyType


@pytest.fixture
def reload(monkeypatch):
    """Has the loader choose again, as in a new process with that variable and a driver that claims that version."""
    driver = machine.find_driver()
    gpu = torch.cuda.get_device_capability()
    built_to_wait = any(float(name.rstrip("af")) >= 9 for name in build_record.read().kernels.architectures)
    if driver.cuda < (12, 3) or gpu < (9, 0) or not built_to_wait:
        pytest.skip("this driver, GPU or wheel has only the plain route")

    with monkeypatch.context() as patch:

        def choose(variable="", cuda=driver.cuda):
            patch.setenv("ENGINE_CUDA_LAUNCH", variable)
            patch.setattr(machine, "find_driver", lambda: dataclasses.replace(driver, cuda=cuda))
            loader._load_cuda.cache_clear()
            loader.load("cuda")

        yield choose
    loader._load_cuda.cache_clear()
    loader.load("cuda")


def edge_types(graph):
    get_edges = ctypes.CDLL("libcuda.so.1").cuGraphGetEdges_v2
    handle, count = ctypes.c_void_p(graph.raw_cuda_graph()), ctypes.c_size_t(256)
    sources, targets = (ctypes.c_void_p * 256)(), (ctypes.c_void_p * 256)()
    data = (ctypes.c_ubyte * 8 * 256)()  # CUgraphEdgeData: two ports, the type, and five spare bytes
    assert get_edges(handle, sources, targets, data, ctypes.byref(count)) == 0
    return {edge[2] for edge in data[: count.value]}


def run_chain():
    """The types of a captured chain's edges, its result, and its result with no graph. Every node is ours."""
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(16, 2048, generator=generator).to("cuda", torch.bfloat16)
    weight = (torch.randn(4096, 2048, generator=generator) * 2048**-0.5).to("cuda", torch.bfloat16)

    def chain():
        x = start
        for _ in range(8):
            x = ops.gated_activation(ops.skinny_linear(ops.rms_norm(x, None, 1e-5), weight, None), "gelu")
        return x

    eager, graph = chain(), torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        captured = chain()
    types = edge_types(graph)
    graph.instantiate()
    graph.replay()
    return types, captured.cpu(), eager.cpu()


@pytest.mark.parametrize("cause", [{"variable": "plain"}, {"cuda": (12, 2)}], ids=["forced", "driver-535"])
def test_the_routes_differ_in_their_graphs_and_agree_in_every_bit(reload, cause):
    reload()
    types, expected, eager = run_chain()
    assert types == {PROGRAMMATIC}
    reload(**cause)
    types, *plain = run_chain()
    assert types == {ORDINARY}
    assert expected.isfinite().all()
    assert expected.any()
    assert all(torch.equal(result, expected) for result in (eager, *plain))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_gives_the_same_tokens_and_scores_on_both_routes(reload, tmp_path, dtype):
    model, outputs = save_checkpoint(FAMILIES["llama"], tmp_path), []
    for route, edge in (("dependent", PROGRAMMATIC), ("plain", ORDINARY)):
        reload(route)
        with LLM(tmp_path, device="cuda", num_kv_blocks=256, **OPTIONS | {"dtype": dtype}) as llm:
            results = llm.generate(*mixed_batch())
            assert run_chain()[0] == {edge}
        if dtype == "float32":
            assert_greedy_match(model, results)
        outputs.append([(result.outputs[0].token_ids, result.outputs[0].logprobs) for result in results])
    assert outputs[0] == outputs[1]


def test_dependent_launch_is_refused_where_the_driver_lacks_it(reload):
    with pytest.raises(ConfigError, match=r"ENGINE_CUDA_LAUNCH='dependent'.*choose one of: plain\."):
        reload("dependent", (12, 2))
