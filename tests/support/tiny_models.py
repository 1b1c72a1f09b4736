"""Seeded checkpoints of every family, small enough to run in milliseconds."""

import torch
import transformers as tf

VOCAB = 259
WINDOW = 24

# Large weights, so that caps, windows and scales move the logits. Six heads over three KV heads, an odd vocabulary
# and an odd inner size all split unevenly over two ranks.
_COMMON = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_LLAMA = {
    **_COMMON,
    "hidden_size": 96,
    "intermediate_size": 131,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
}
_OPT = {**_COMMON, "hidden_size": 48, "ffn_dim": 131, "num_hidden_layers": 3, "num_attention_heads": 3, "init_std": 0.2}
_GEMMA4 = {
    **_LLAMA,
    "num_attention_heads": 4,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "vocab_size_per_layer_input": VOCAB,
    "final_logit_softcapping": 4.0,
    "initializer_range": 0.1,
}
_SLIDING, _FULL = "sliding_attention", "full_attention"

FAMILIES = {
    "gpt2": tf.GPT2Config(
        **_COMMON, n_embd=48, n_head=3, n_layer=3, initializer_range=0.2, scale_attn_by_inverse_layer_idx=True
    ),
    "opt": tf.OPTConfig(**_OPT),
    "opt-350m": tf.OPTConfig(**_OPT, word_embed_proj_dim=32, do_layer_norm_before=False),
    "llama": tf.LlamaConfig(**_LLAMA, attention_bias=True, mlp_bias=True),
    "mistral": tf.MistralConfig(**_LLAMA, sliding_window=WINDOW),
    "qwen2": tf.Qwen2Config(**_LLAMA, use_sliding_window=True, sliding_window=WINDOW, max_window_layers=2),
    "qwen3": tf.Qwen3Config(**_LLAMA, head_dim=32, tie_word_embeddings=True),
    "gemma2": tf.Gemma2Config(
        **{**_LLAMA, "num_hidden_layers": 4},
        head_dim=16,
        query_pre_attn_scalar=9,
        sliding_window=WINDOW,
        attn_logit_softcapping=5.0,
        final_logit_softcapping=4.0,
    ),
    "gemma3": tf.Gemma3TextConfig(
        **_LLAMA,
        head_dim=16,
        query_pre_attn_scalar=9,
        sliding_window=WINDOW,
        layer_types=[_SLIDING, _FULL, _SLIDING],
        rope_parameters={
            _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
            _FULL: {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 8.0},
        },
    ),
    "gemma4": tf.Gemma4TextConfig(
        **{**_GEMMA4, "num_hidden_layers": 7, "num_key_value_heads": 1},
        layer_types=[_SLIDING, _SLIDING, _FULL, _SLIDING, _SLIDING, _SLIDING, _FULL],
        num_kv_shared_layers=3,
        hidden_size_per_layer_input=8,
        use_double_wide_mlp=True,
    ),
    "gemma4-31b": tf.Gemma4TextConfig(
        **{**_GEMMA4, "num_key_value_heads": 4},
        layer_types=[_SLIDING, _SLIDING, _FULL],
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
    ),
    "gemma4-12b": tf.Gemma4UnifiedTextConfig(
        **{**_GEMMA4, "num_hidden_layers": 4, "num_key_value_heads": 2},
        layer_types=[_SLIDING, _FULL, _SLIDING, _FULL],
        num_kv_shared_layers=2,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
    ),
}

# Five experts, which two ranks share unevenly, and inner sizes that end inside a panel.
_EXPERTS = {**_LLAMA, "num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 44}
MIXTURES = {
    "qwen3-moe": tf.Qwen3MoeConfig(
        **_LLAMA,
        head_dim=32,
        num_experts=5,
        num_experts_per_tok=3,
        moe_intermediate_size=64,
        norm_topk_prob=True,
        mlp_only_layers=[1],
    ),
    "mixtral": tf.MixtralConfig(**_EXPERTS, sliding_window=WINDOW),
    "granite-moe": tf.GraniteMoeConfig(
        **_EXPERTS,
        embedding_multiplier=3.0,
        attention_multiplier=0.125,
        residual_multiplier=0.6,
        logits_scaling=2.0,
        tie_word_embeddings=True,
    ),
    "gemma4-26b": tf.Gemma4TextConfig(
        **{**_GEMMA4, "num_key_value_heads": 2},
        layer_types=[_SLIDING, _SLIDING, _FULL],
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=5,
        top_k_experts=2,
        moe_intermediate_size=40,
    ),
}
FAMILIES |= MIXTURES

_LINEAR = "linear_attention"
# Two ranks share three key heads unevenly, and both hold the lone one of Qwen3-Next.
DELTA_NET = {
    **_LLAMA,
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "layer_types": [_LINEAR, _LINEAR, _FULL],
}
SHARED_EXPERT = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 40,
}
FAMILIES["qwen3.5"] = tf.Qwen3_5TextConfig(**DELTA_NET)
FAMILIES["qwen3-next"] = tf.Qwen3NextConfig(
    **DELTA_NET | {"linear_num_key_heads": 1, "layer_types": [_LINEAR, _FULL, _LINEAR]},
    **SHARED_EXPERT,
    mlp_only_layers=[1],
    norm_topk_prob=False,
)

# Its experts are stored in a way of their own, so it stands apart from the families that every layout is tried on.
GPT_OSS = tf.GptOssConfig(
    **_EXPERTS | {"intermediate_size": 64},
    head_dim=16,
    sliding_window=WINDOW,
    # Low enough to be reached. An older transformers ignores the setting.
    swiglu_limit=1.0 if hasattr(tf.GptOssConfig, "swiglu_limit") else 7.0,
    rope_parameters={"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "truncate": False},
)


def build_model(config, seed=0):
    """transformers starts norms, biases and scalars at constants, which would hide a mistake in loading them."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = tf.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        ).eval()
        for tensor in model.state_dict().values():
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor.add_(torch.randn_like(tensor), alpha=0.1)
        for name, tensor in model.state_dict().items():
            if name.endswith("A_log"):  # It starts with states that forget within a token or two.
                tensor.sub_(4)
    return model


def save_checkpoint(config, folder, seed=0, **options):
    model = build_model(config, seed)
    model.save_pretrained(folder, **options)
    return model
