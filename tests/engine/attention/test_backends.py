"""Every backend gives each case right, or names the feature that it lacks."""

import shutil
from dataclasses import replace
from importlib import metadata

import pytest
import torch
from attention_cases import STALE, Case, error_ratio, make_problem
from oracle import mixed_batch, rounding_error, worst_error
from safetensors.torch import load_file, save_file

from engine import GenerationError, SamplingParams
from engine.attention.backend import AttentionSpec
from engine.attention.batch import Batch
from engine.attention.kv_cache import LayerCache
from engine.attention.selection import create_backend
from engine.errors import ConfigError, InstallationError
from engine.native import loader

PACKAGES = {"native": "torch", "flash-attn": "flash-attn-4", "xformers": "xformers"}
MIXED = Case(decodes=(1, 37, 150), prefills=((70, 70), (1, 18), (21, 140)))
# Case, and for each backend that refuses it, the words it must use.
TABLE = {
    "mixed": (MIXED, {}),
    "page edges": (Case(decodes=(15, 16, 17, 128, 129), prefills=((16, 16), (17, 32), (65, 129))), {}),
    "decodes only": (Case(decodes=(700, 3, 64)), {}),
    "no groups": (replace(MIXED, heads=2), {}),
    "groups of 7": (replace(MIXED, heads=14), {}),
    "window": (replace(MIXED, window=33), {}),
    "soft cap": (replace(MIXED, soft_cap=2.0), {"xformers": "soft cap"}),
    "sinks": (replace(MIXED, sinks=True), {"flash-attn": "sinks", "xformers": "sinks"}),
    "head 128": (replace(MIXED, head_size=128), {}),
    "head 256": (replace(MIXED, head_size=256), {}),
    "head 512": (replace(MIXED, head_size=512), {"flash-attn": "head size of 512"}),
    "head 520": (replace(MIXED, head_size=520), dict.fromkeys(PACKAGES, "head size of 520")),
}


def installed(name):
    try:
        return bool(metadata.version(PACKAGES[name]))
    except metadata.PackageNotFoundError:
        return False


@pytest.fixture(params=PACKAGES)
def name(request, device):
    if request.param != "native" and (device == "cpu" or not installed(request.param)):
        pytest.skip(f"needs a GPU and the {request.param} extra")
    loader.load(device)
    return request.param


@pytest.mark.parametrize("row", TABLE)
def test_a_backend_is_right_or_refuses(name, device, row):
    case, refusals = TABLE[row]
    backend = create_backend(name, torch.device(device))
    spec = AttentionSpec(case.heads, case.kv_heads, case.head_size, case.head_size**-0.5, case.window, case.soft_cap)
    problem = make_problem(case, torch.bfloat16)
    given = problem.arguments(device)
    spec = replace(spec, sinks=given["sinks"])
    lacking = backend.lacks(spec, torch.bfloat16)
    if name in refusals:
        assert refusals[name] in lacking
        return
    assert lacking is None

    # As in the engine's cache on a GPU: what no query may see is finite, and stale entries name real blocks.
    cache = LayerCache(case.kv_heads, case.kv_heads, case.head_size, case.window)
    cache.group = 0
    cache.keys, cache.values = (given[half].nan_to_num(77.0).contiguous() for half in ("k_cache", "v_cache"))
    table = given["block_table"].masked_fill(given["block_table"] == STALE, 0)
    queries, lengths = map(list, zip(*case.sequences, strict=True))
    batch = Batch(
        None,
        None,
        [],
        [table],
        given["query_start"],
        given["seq_lens"],
        queries,
        lengths,
        len(case.decodes),
        max(queries),
    )
    out = torch.full(given["q"].shape, torch.nan, dtype=torch.bfloat16, device=device)
    backend.attend(given["q"], cache, batch, spec, out)
    assert error_ratio(out, problem.reference()) <= 1


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_model_runs_on_a_backend_or_is_refused_by_name(checkpoint, load, name, family):
    folder, model = checkpoint(family)
    if (name, family) == ("xformers", "gemma2"):
        with pytest.raises(ConfigError, match="needs an attention soft cap, which the xformers backend lacks"):
            load(folder, attention_backend=name, dtype="bfloat16")
        return
    dtype = torch.bfloat16 if family == "gemma2" else torch.float16
    results = load(folder, attention_backend=name, dtype=dtype).generate(*mixed_batch())
    assert worst_error(model, results) < 2 * rounding_error(model, results, dtype)


def test_the_nan_that_a_failed_request_leaves_in_the_cache_reaches_no_later_one(checkpoint, load, name, tmp_path):
    file = shutil.copytree(checkpoint("llama")[0], tmp_path / "model") / "model.safetensors"
    tensors = load_file(file)
    tensors["model.embed_tokens.weight"][3] = torch.nan
    save_file(tensors, file)
    llm = load(file.parent, attention_backend=name, dtype="float16", num_kv_blocks=3, enable_prefix_caching=False)
    request = [list(range(4, 17))], SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, logit_bias={3: -100})
    before = llm.generate(*request)[0].outputs[0].token_ids
    with pytest.raises(GenerationError, match="NaN"):
        llm.generate([[3] * 47], SamplingParams(max_tokens=1))
    assert llm.generate(*request)[0].outputs[0].token_ids == before


@pytest.mark.parametrize("extra", ["flash-attn", "xformers"])
def test_an_extra_that_cannot_run_is_refused_with_the_reason(extra):
    with pytest.raises(InstallationError, match="only on a GPU" if installed(extra) else rf"pinion-engine\[{extra}\]"):
        create_backend(extra, torch.device("cpu"))
