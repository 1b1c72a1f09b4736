"""Seeded DeepSeek-V4.1 checkpoints, and NVIDIA's nemo-automodel as their oracle. transformers lacks the model."""

import json
import re
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from engine.layers.formats.quantised import FP4_SIZES

# With fewer indexer heads, ties among the scores make the oracle disagree with itself.
TINY = {
    "vocab_size": 264, "hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 8,
    "num_attention_heads": 6, "head_dim": 64, "qk_rope_head_dim": 16, "q_lora_rank": 32, "o_lora_rank": 32,
    "o_groups": 3, "n_routed_experts": 7, "num_experts_per_tok": 2, "swiglu_limit": 1.0, "sliding_window": 8,
    "compress_ratios": [0, 2, 2, 2, 1, 1, 1, 1], "kv_source_layer_ids": [1, 3, 4],
    "index_source_layer_ids": [1, 3, 4, 6], "index_n_heads": 24, "index_head_dim": 32, "index_topk": 4,
    "candidate_source_layer_id": 4, "candidate_topk_blocks": 3, "candidate_block_size": 4,
    "engram_layer_ids": [1, 3], "engram_num_embeddings": [1024, 1025], "engram_vocab_size": 100, "engram_n_heads": 2,
    "engram_head_dim": 64, "num_nextn_predict_layers": 0, "max_position_embeddings": 2048,
    "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512},
}  # fmt: skip
UNROUNDED = {"hf_overrides": {"text_config": {"kv_rounding": False}}}

_BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
# As the byte-level alphabet spells " A", "É" and two line ends, which each fall into another token's class.
_FOLDED = ["ĠA", "Ãī", "ĊĊ"]
_IN_FP8 = r".*\.(attn\.w(q_a|q_b|kv|o_a|o_b)|indexer\.wq_b|shared_experts\.w\d|engram\.(wkv|embed))\.weight"


def _tokenizer(vocab_size):
    """It has fewer tokens than the model only if the model has fewer than 262."""
    entries = ["<s>", "</s>", "<pad>", *_FOLDED, *_BYTES, *(f"word{number}" for number in range(vocab_size))]
    model = tokenizers.models.BPE({entry: token for token, entry in enumerate(entries[:vocab_size])}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **specials)


def _build(text_config, tokenizer):
    from nemo_automodel.components.models.common import BackendConfig
    from nemo_automodel.components.models.deepseek_v41.config import DeepseekV41Config
    from nemo_automodel.components.models.deepseek_v41.model import DeepseekV41ForCausalLM

    config = DeepseekV41Config({**text_config, "dtype": "float32"}, {"num_hidden_layers": 0}, dtype="float32")
    parts = {"attn": "eager", "linear": "torch", "rms_norm": "torch_fp32", "experts": "torch", "dispatcher": "torch"}
    return DeepseekV41ForCausalLM(config, backend=BackendConfig(**parts), tokenizer=tokenizer).eval()


def save_deepseek(text_config, folder, *, narrow=False):
    """Under the released names and, if `narrow`, in the released number formats."""
    from nemo_automodel.components.models.deepseek_v41.engram import _compressed_token_map

    tokenizer = _tokenizer(text_config["vocab_size"])
    tokenizer.save_pretrained(folder)
    text_config = {**text_config, "engram_compressed_vocab_size": _compressed_token_map(tokenizer)[1]}
    model, generator, tensors = _build(text_config, tokenizer), torch.Generator().manual_seed(0), {}
    for name, like in sorted(model.state_dict_adapter.to_hf(model.state_dict()).items()):
        noise = torch.randn(like.shape, generator=generator)
        if like.dim() == 1:
            tensors[name] = 0.2 * noise + name.endswith(("norm.weight", "_scale"))
        else:
            is_product = not name.endswith(("embed.weight", "_weight"))
            tensors[name] = noise * like.shape[1] ** -0.5 if is_product else noise
    config = {"model_type": "deepseek_v41", "architectures": ["DeepseekV41ForCausalLM"], "text_config": text_config}
    if narrow:
        tensors = {name: part for pair in tensors.items() for name, part in _narrowed(*pair).items()}
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [32, 32],
            "scale_fmt": "ue8m0",
            "expert_dtype": "fp4",
        }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def _narrowed(name, weight):
    is_expert = ".experts." in name
    if not (is_expert or re.fullmatch(_IN_FP8, name)):
        return {name: weight}
    blocks = weight.unflatten(1, (-1, 32)).unflatten(0, (-1, 1 if is_expert or ".embed." in name else 32))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / (6 if is_expert else 448)).log2().ceil().exp2()
    scaled = (blocks / scales).reshape(weight.shape)
    if is_expert:
        codes = ((scaled.abs()[..., None] - torch.tensor(FP4_SIZES)).abs().argmin(-1) + 8 * (scaled < 0)).byte()
        codes = (codes[:, ::2] + 16 * codes[:, 1::2]).view(torch.int8)
    else:
        codes = scaled.to(torch.float8_e4m3fn)
    return {name: codes, name.removesuffix("weight") + "scale": scales[:, 0, :, 0].to(torch.float8_e8m0fnu)}


class DeepseekOracle:
    """Called like a model of transformers. It reads the folder with its own loader."""

    def __init__(self, folder, *, rounding=False):
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
        self.model = _build(json.loads((folder / "config.json").read_text())["text_config"], tokenizer)
        stored = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
        self.model.load_state_dict(self.model.state_dict_adapter.from_hf(stored))
        self._rounding = rounding

    def __call__(self, tokens, use_cache=False):
        name = "nemo_automodel.components.models.deepseek_v41.attention.quantize_cache"
        unrounded = nullcontext() if self._rounding else mock.patch(name, lambda values, **_: values)
        with torch.compiler.set_stance("force_eager"), unrounded:
            return SimpleNamespace(logits=self.model(tokens.cpu()).logits)
