import pytest
import torch

from engine.attention.kv_cache import KVCache, LayerCache

SHAPES = {
    "uniform": ([(2, 16, 0)] * 4, (0,)),
    "gemma2": ([(2, 16, 64), (2, 16, 0)] * 3, (64, 0)),
    "gemma4-e2b": (([(1, 256, 512)] * 4 + [(1, 512, 0)]) * 3, (512, 512, 0)),
    "gemma4-31b": (([(16, 256, 1024)] * 5 + [(4, 512, 0)]) * 2, (1024,) * 10 + (0,)),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_block_serves_any_group_with_no_byte_wasted_or_shared(name):
    shapes, windows = SHAPES[name]
    layers = [LayerCache(heads, heads, size, window) for heads, size, window in shapes]
    cache = KVCache(layers, torch.float32, torch.device("cpu"))
    cache.allocate(3)
    assert cache.windows == windows
    for group in range(len(windows)):
        halves = [half for layer in layers if layer.group == group for half in (layer.keys, layer.values)]
        assert sum(half[1].numel() * 4 for half in halves) == cache.block_bytes
        for mark, half in enumerate(halves):
            half[1] = mark
        cache.copy_blocks(torch.tensor([[1, 2]], dtype=torch.int32))
        assert all((half[2] == mark).all() for mark, half in enumerate(halves))


def test_on_the_cpu_the_first_blocks_of_all_layers_share_the_first_pages():
    layers = [LayerCache(2, 2, 16, 0) for _ in range(4)]
    cache = KVCache(layers, torch.float32, torch.device("cpu"))
    cache.allocate(1000)
    starts = [half[2].data_ptr() for layer in layers for half in (layer.keys, layer.values)]
    assert max(starts) - layers[0].keys.data_ptr() < 3 * cache.block_bytes
