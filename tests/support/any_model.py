"""A seeded tiny checkpoint of any model type that transformers has."""

import inspect

import torch
from tiny_models import VOCAB
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

# A config takes those that it knows. Windows, chunks and thresholds are shorter than the tests' prompts.
_SMALL = {
    VOCAB: "vocab_size vocab_size_per_layer_input text_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    96: "intermediate_size intermediate_size_mlp ffn_dim n_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "dense_intermediate_size prefix_dense_intermediate_size",
    64: "hidden_size n_embd d_model word_embed_proj_dim embedding_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank",
    24: "sliding_window attention_chunk_size local_attention",
    16: "head_dim v_head_dim kv_channels global_head_dim floor_scale",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim qk_nope_head_dim rotary_dim "
    "hidden_size_per_layer_input laurel_rank zero_expert_num",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head n_heads "
    "decoder_attention_heads encoder_attention_heads",
    2: "num_key_value_heads kv_n_heads num_experts_per_tok moe_k moe_topk moe_top_k n_group eos_token_id",
    1: "topk_group first_k_dense_replace bos_token_id encoder_layers",
    0: "pad_token_id num_kv_shared_layers",
}
_SIZES = {name: size for size, names in _SMALL.items() for name in names.split()} | {"is_decoder": True}
_LATENT = {"num_key_value_heads": 4, "head_dim": ...}
_DRAFT = {
    "hidden_size": 64,
    "model_type": "gemma4_text",
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}
# What the sizes above do not settle. `...` leaves a setting at its default.
_OWN = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 2.0}},
    "dots1": {"n_shared_experts": 1},
    "dory": {"initializer_range": 1.0},  # Its scales are divided by this.
    "emu3": {
        "vocabulary_map": {"<image>": 3},
        "vq_config": {"base_channels": 32, "channel_multiplier": [1], "hidden_size": 32},
    },
    "gemma4_assistant": {"text_config": _DRAFT},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},  # transformers clears that token's row of the tied head as it loads.
}


def tiny_config(kind, **changes):
    config_class = CONFIG_MAPPING[kind]
    return config_class(**_settings(config_class, _OWN.get(kind, {}) | changes))


def _settings(config_class, own):
    known = inspect.signature(config_class.__init__).parameters.keys() | getattr(
        config_class, "__dataclass_fields__", {}
    )
    settings = {name: size for name, size in _SIZES.items() if name in known}
    settings |= _LATENT if "kv_lora_rank" in known else {}
    for name in config_class.sub_configs.keys() - own.keys():
        if (inner := getattr(config_class(), name)) is not None:
            settings[name] = _settings(type(inner), _OWN.get(inner.model_type, {})) | {"model_type": inner.model_type}
    return {name: value for name, value in (settings | own).items() if value is not ...}


@torch.no_grad()
def save_any(config, folder):
    """Returns the model as transformers loads it from there. Its weights are large enough for a fault to show."""
    sees = config.get_text_config() is not config and config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    with torch.device("meta"):
        assert auto.from_config(config).num_parameters() < 2e7, "its config is not tiny"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto.from_config(config, dtype=torch.float32)
        biases = [(name, each) for name, each in model.named_buffers() if "correction_bias" in name]
        for name, tensor in [*model.named_parameters(), *biases]:
            if tensor.is_floating_point() and (tensor.squeeze().ndim < 2 or name.endswith("bias")):
                tensor.add_(torch.randn_like(tensor), alpha=0.2)
            elif tensor.is_floating_point():
                tensor.normal_(0, 0.12)
    model.save_pretrained(folder)
    return auto.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager").eval()
