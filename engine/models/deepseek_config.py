"""DeepSeek-V4.1's config.json, for which no released transformers has a class."""

import copy
import math
from typing import Any

from transformers import PreTrainedConfig

from engine.common.checks import Checks

# What is left out is as in V4.1-Flash.
_COUNTS = {
    "vocab_size": 129_280,
    "hidden_size": 5120,
    "num_hidden_layers": 40,
    "max_position_embeddings": 1_048_576,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1280,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "sliding_window": 128,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 384,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2304,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
}
_CANDIDATE_COUNTS = {"candidate_topk_blocks": 2048, "candidate_block_size": 8}
_ENGRAM_COUNTS = {
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 16_000_000,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "engram_compressed_vocab_size": 99_092,
}
_POSITIVE = {
    "rms_norm_eps": 1e-20,
    "hc_eps": 1e-6,
    "rope_theta": 10_000.0,
    "compress_rope_theta": 160_000.0,
    "routed_scaling_factor": 1.5,
}
_LISTS = {
    "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20,
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "engram_layer_ids": [1, 14],
    "engram_num_embeddings": [384_006_168, 384_016_682],
}
# No other value of these is supported.
_FIXED = {
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "attention_bias": False,
    "tie_word_embeddings": False,
}
_OTHERS = {
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "norm_topk_prob": True,
    "candidate_source_layer_id": 20,
    "engram_pad_token_id": 2,
    "eos_token_id": 1,
    "kv_rounding": True,  # The engine's own setting.
}
_DEFAULTS: dict[str, Any] = _COUNTS | _CANDIDATE_COUNTS | _ENGRAM_COUNTS | _POSITIVE | _LISTS | _FIXED | _OTHERS
_YARN = {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 65_536}
# An entry's tokens must lie in one block of the cache.
_RATIOS = (0, 1, 2, 4, 8)

check = Checks(lambda message, _: ValueError(message))


class DeepseekTextConfig(PreTrainedConfig):  # type: ignore[no-untyped-call]
    model_type = "deepseek_v41_text"

    def __init__(self, **given: Any) -> None:
        stated = [given.pop(name, None) for name in ("rope_parameters", "rope_scaling")]
        rope = dict(next((each for each in stated if each is not None), _YARN))
        given.setdefault("rope_theta", rope.get("rope_theta"))
        own = {
            name: default if (value := given.pop(name, None)) is None else value for name, default in _DEFAULTS.items()
        }
        super().__init__(**given)
        vars(self).update(copy.deepcopy(own), rope_parameters={"rope_type": rope.get("type", "default")} | rope)
        _check_values(self)
        _check_layers(self)


class DeepseekConfig(PreTrainedConfig):  # type: ignore[no-untyped-call]
    model_type = "deepseek_v41"

    def __init__(self, text_config: dict[str, Any] | None = None, **given: Any) -> None:
        inherited = {name: given[name] for name in ("eos_token_id", "tie_word_embeddings") if name in given}
        super().__init__(**given)
        self.text_config = DeepseekTextConfig(**inherited | (text_config or {}))


def _check_values(config: Any) -> None:
    for name in _LISTS:
        if not isinstance(values := getattr(config, name), list):
            check.refuse(name, "a list", values)
        for value in values:
            check.integer(f"each of {name}", value, 0)
    nominates = check.integer("candidate_source_layer_id", config.candidate_source_layer_id, -1) >= 0
    for name in (*_COUNTS, *(_CANDIDATE_COUNTS if nominates else ())):
        check.integer(name, getattr(config, name), 1)
    for name in _POSITIVE:
        check.number(name, getattr(config, name), 0, math.inf, above=True)
    for name, only in _FIXED.items():
        if getattr(config, name) != only:
            check.refuse(name, repr(only), getattr(config, name))
    for name in ("norm_topk_prob", "kv_rounding"):
        check.flag(name, getattr(config, name))
    check.number("swiglu_limit", config.swiglu_limit, 0, math.inf)
    check.choice("the RoPE type", config.rope_parameters["rope_type"], ("default", "yarn"))
    check.integer("qk_rope_head_dim", config.qk_rope_head_dim, 2, min(config.head_dim, config.index_head_dim))
    units = {"head_dim": 8, "index_head_dim": 8, "qk_rope_head_dim": 2, "num_attention_heads": config.o_groups}
    for name, unit in units.items():
        if getattr(config, name) % unit:
            check.refuse(name, f"a multiple of {unit}", getattr(config, name))
    if config.engram_layer_ids:
        for name in _ENGRAM_COUNTS:
            # Classes are cached in float32, and the search for primes is a plain one.
            most = 2**32 if name == "engram_vocab_size" else 2**24
            check.integer(name, getattr(config, name), 2 if name.endswith("size") else 1, most)
        check.integer("engram_pad_token_id", config.engram_pad_token_id, 0, config.vocab_size - 1)
        if len(config.engram_num_embeddings) != len(set(config.engram_layer_ids)):
            check.refuse("engram_num_embeddings", "a number for each of engram_layer_ids", config.engram_num_embeddings)


def _check_layers(config: Any) -> None:
    ratios, nominator = config.compress_ratios[: config.num_hidden_layers], config.candidate_source_layer_id
    sources, indexers = config.kv_source_layer_ids, config.index_source_layer_ids
    if len(ratios) < config.num_hidden_layers or not set(ratios) <= set(_RATIOS):
        check.refuse("compress_ratios", f"one of {_RATIOS} for each layer", ratios)
    if not set(sources) <= set(indexers):
        check.refuse("index_source_layer_ids", "a list that holds all of kv_source_layer_ids", indexers)
    if nominator not in (-1, *sources):
        check.refuse("candidate_source_layer_id", "-1 or one of kv_source_layer_ids", nominator)
    shared = 0
    for index, ratio in enumerate(ratios):
        shared, name = ratio if index in sources else shared, f"compress_ratios[{index}]"
        if index in indexers and not ratio:
            check.refuse(name, "above 0 in one of index_source_layer_ids", ratio)
        if ratio not in (0, shared):
            check.refuse(name, "0, or that of the last of kv_source_layer_ids before it", ratio)
        if index in indexers and 0 <= nominator < index and ratio != ratios[nominator]:
            check.refuse(name, "that of candidate_source_layer_id, whose candidates it takes", ratio)
