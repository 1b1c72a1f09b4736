"""Bad arguments raise an error that names them, before anything is written."""

import math

import pytest
import torch

from engine.native import ops


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def valid_arguments(op):
    caches = {"k_cache": torch.randn(3, 16, 2, 8), "v_cache": torch.randn(3, 16, 2, 8)}
    write = {"k": torch.randn(3, 2, 8), "v": torch.randn(3, 2, 8), "slots": ints(0, 1, 47), **caches}
    rotation = {"positions": ints(0, 1, 9), "cos_sin": torch.randn(10, 8)}
    norm = {"x": torch.randn(3, 8), "weight": torch.randn(8), "eps": 1e-6, "residual": torch.randn(3, 8)}
    batch = {"block_table": ints([0, 0], [1, 2]), "query_start": ints(0, 1, 3), "seq_lens": ints(4, 20)}
    q = torch.randn(3, 4, 8)
    return {
        "paged_attention": {"q": q, **caches, **batch, "num_decodes": 1, "max_query_len": 2, "scale": 1.0},
        "write_kv": write,
        "rope": {"x": q, **rotation},
        "rope_write_kv": {"q": q, **write, **rotation},
        "copy_blocks": {"pool": torch.randn(2, 4, 8), "pairs": ints([0, 1])},
        "rms_norm": norm,
        "layer_norm": {**norm, "bias": torch.randn(8)},
        "gated_activation": {"x": torch.randn(3, 8), "kind": "silu"},
        "sample": {"logits": torch.randn(3, 8), "settings": None},
        "penalise": {"logits": torch.randn(1, 2), "counts": ints([1, 2]), "penalties": ints([0, 0, 0, 0])},
        "score": {"logits": torch.randn(3, 8), "tokens": ints(0, 1, 7), "top": 8},
    }[op]


def both_caches(*shape):
    return {"k_cache": torch.zeros(shape), "v_cache": torch.zeros(shape)}


BAD_ARGUMENTS = [
    ("paged_attention", {"q": torch.zeros(3, 32)}, r"q must have shape \[\*, \*, \*\], not \[3, 32\]"),
    ("paged_attention", {"q": torch.zeros(3, 3, 8)}, "3 query heads must be a multiple of the 2 KV heads"),
    ("paged_attention", {"q": torch.zeros(3, 4, 8).double()}, "must be float32, float16 or bfloat16"),
    ("paged_attention", {"q": torch.zeros(3, 4, 8).half()}, "k_cache must have dtype Half, not Float"),
    ("paged_attention", {"q": torch.zeros(3, 8, 4).mT}, "q must be dense"),
    ("paged_attention", {"q": torch.zeros(3, 4, 12), **both_caches(3, 16, 2, 12)}, "multiple of 8 up to 512"),
    ("paged_attention", {"q": torch.zeros(3, 4, 520), **both_caches(3, 16, 2, 520)}, "multiple of 8 up to 512"),
    ("paged_attention", {"q": torch.zeros(3, 4098, 8)}, "at most 4096 heads"),
    ("paged_attention", both_caches(3, 24, 2, 8), "power of two from 16 to 256, not 24"),
    ("paged_attention", both_caches(3, 16, 0, 8), "multiple of the 0 KV heads"),
    ("paged_attention", {"v_cache": torch.zeros(2, 16, 2, 8)}, "v_cache must have shape"),
    ("paged_attention", {"out": torch.zeros(2, 4, 8)}, "out must have shape"),
    ("paged_attention", {"seq_lens": torch.tensor([4, 20])}, "seq_lens must have dtype Int, not Long"),
    ("paged_attention", {"query_start": ints(0, 3)}, r"query_start must have shape \[3\]"),
    ("paged_attention", {"num_decodes": 3}, "num_decodes is 3 for 2 sequences"),
    ("paged_attention", {"max_query_len": 0}, "max_query_len must be positive"),
    ("paged_attention", {"window": -1}, "window must be positive"),
    ("paged_attention", {"soft_cap": -1.0}, "soft_cap must be positive"),
    ("paged_attention", {"sinks": torch.zeros(2)}, r"sinks must have shape \[4\]"),
    ("paged_attention", {"prefixes": ints(*[[0]] * 8)}, "prefixes must be longer than num_decodes"),
    ("paged_attention", {"prefixes": ints(*[[0, 0]] * 8), "window": 5}, "cannot be shared under a window"),
    ("paged_attention", {"coding": torch.ones(3, 2, 8)}, "k_cache must have dtype Float8_e4m3fn"),
    ("paged_attention", {"scale": math.nan}, "scale must be positive"),
    ("sample", {"logits": torch.zeros(3, 0)}, "logits has no columns"),
    ("sample", {"settings": ints([0] * 6)}, r"settings must have shape \[3, 6\]"),
    ("penalise", {"logits": torch.zeros(1, 2).half()}, "logits must be float32"),
    ("penalise", {"counts": ints([1])}, "counts must have shape"),
    ("score", {"top": 9}, "top must be from 0 to the 8 columns"),
    ("score", {"tokens": ints(0)}, "tokens must have shape"),
    ("write_kv", {"v": torch.zeros(2, 2, 8)}, "v must have shape"),
    ("write_kv", {"slots": ints(0, 1)}, "slots must have shape"),
    ("write_kv", both_caches(3, 16, 1, 8), "k_cache must have shape"),
    ("rope", {"x": torch.zeros(3, 4, 7)}, "head size must be even"),
    ("rope", {"cos_sin": torch.zeros(10, 8).half()}, "cos_sin must have dtype Float"),
    ("rope", {"cos_sin": torch.zeros(0, 8)}, "cos_sin has no rows"),
    ("rope_write_kv", {"k": torch.zeros(2, 2, 8)}, "k must have shape"),
    ("copy_blocks", {"pairs": ints(0, 1)}, "pairs must have shape"),
    ("rms_norm", {"first": torch.ones(8), "residual": None}, "first is for what joins a residual"),
    ("rms_norm", {"x": torch.zeros(8)}, "x must have shape"),
    ("rms_norm", {"weight": torch.zeros(7)}, "weight must have shape"),
    ("rms_norm", {"weight": None, "offset": 1.0}, "offset is added to weight"),
    ("rms_norm", {"residual": torch.zeros(2, 8)}, "residual must have shape"),
    ("layer_norm", {"bias": torch.zeros(8).half()}, "bias must have dtype"),
    ("layer_norm", {"eps": -1.0}, "eps must not be negative"),
    ("gated_activation", {"x": torch.zeros(3, 7)}, "even number of columns"),
    ("gated_activation", {"kind": "relu"}, "one of silu, gelu, gelu_tanh"),
]

BAD_INDICES = [
    ("paged_attention", {"block_table": ints([0, 0], [1, 3])}, r"block_table\[1, 1\] is 3"),
    ("paged_attention", {"block_table": ints([-1, 0], [1, 2])}, r"block_table\[0, 0\] is -1"),
    ("paged_attention", {"seq_lens": ints(4, 33)}, r"seq_lens\[1\] is 33"),
    ("paged_attention", {"seq_lens": ints(4, 1)}, r"seq_lens\[1\] is 1"),
    ("paged_attention", {"seq_lens": ints(-4, 20)}, r"seq_lens\[0\] is -4"),
    ("paged_attention", {"query_start": ints(0, 1, 4)}, "query_start must run from 0"),
    ("paged_attention", {"query_start": ints(0, 2, 3)}, "sequence 0 has 2 queries"),
    ("paged_attention", {"query_start": ints(0, 1, 0)}, "sequence 1 has -1 queries"),
    ("paged_attention", {"max_query_len": 1}, "sequence 1 has 2 queries"),
    ("write_kv", {"slots": ints(0, 1, 48)}, r"slots\[2\] is 48"),
    ("rope", {"positions": ints(0, 1, 10)}, r"positions\[2\] is 10"),
    ("rope_write_kv", {"positions": ints(0, 1, -1)}, r"positions\[2\] is -1"),
    ("rope_write_kv", {"slots": ints(0, 1, 48)}, r"slots\[2\] is 48"),
    ("copy_blocks", {"pairs": ints([0, 1], [2, 4])}, "block 4 is outside"),
    ("copy_blocks", {"pairs": ints([-1, 1])}, "block -1 is outside"),
    ("copy_blocks", {"pairs": ints([0, 1], [1, 2])}, "destination 1 appears twice"),
    ("penalise", {"penalties": ints([1, 0, 0, 0])}, "row 0 has slot 1, outside the 1 rows"),
]


def assert_refused(op, changes, message, device):
    original = valid_arguments(op) | changes
    tensors = {name: value.to(device, copy=True) for name, value in original.items() if torch.is_tensor(value)}
    with pytest.raises(RuntimeError, match=message):
        getattr(ops, op)(**original | tensors)
    assert all(torch.equal(tensor.cpu(), original[name]) for name, tensor in tensors.items())


def row_ids(table):
    return [f"{op}-{'-'.join(changes)}" for op, changes, _ in table]


@pytest.mark.parametrize(("op", "changes", "message"), BAD_ARGUMENTS, ids=row_ids(BAD_ARGUMENTS))
def test_bad_arguments_are_refused(op, changes, message, device_type):
    assert_refused(op, changes, message, device_type)


def test_norms_that_rope_cannot_apply_are_refused(device_type):
    weight = torch.ones(8, device=device_type)
    assert_refused("rope_write_kv", {"norms": (weight, weight, 0.1, 0.0)}, "for heads of 64, 128 or 256", device_type)


@pytest.mark.parametrize(("op", "changes", "message"), BAD_INDICES, ids=row_ids(BAD_INDICES))
def test_bad_indices_are_refused_on_the_cpu(op, changes, message):
    assert_refused(op, changes, message, "cpu")


@pytest.mark.parametrize("op", ["paged_attention", "write_kv", "rope", "rope_write_kv", "copy_blocks", "layer_norm"])
def test_a_tensor_on_another_device_is_refused(op, device_type):
    arguments = valid_arguments(op)
    # Without a GPU there is no second device with kernels, and it is torch that refuses.
    other, message = ("cuda", "on another device") if device_type == "cuda" else ("meta", "(?i)meta")
    for name in (name for name, value in arguments.items() if torch.is_tensor(value)):
        with pytest.raises(RuntimeError, match=message):
            getattr(ops, op)(**arguments | {name: arguments[name].to(other)})
