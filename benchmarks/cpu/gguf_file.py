"""Writes a Llama checkpoint as a float32 GGUF file, as llama.cpp's own converter would but without a tokenizer."""

from pathlib import Path

import gguf
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig


def convert(folder: Path, target: Path) -> None:
    config = AutoConfig.from_pretrained(folder)
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = _pair_neighbours(tensor, config.head_dim)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def matrix_size(path: Path) -> tuple[int, int]:
    """The weights in a file's matrices, and their bytes."""
    matrices = [tensor for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) == 2]
    return sum(int(tensor.n_elements) for tensor in matrices), sum(int(tensor.n_bytes) for tensor in matrices)


def _pair_neighbours(weight: Tensor, head_size: int) -> Tensor:
    """llama.cpp's RoPE turns elements 2i and 2i + 1 of a head together, and the checkpoint's i and i + half."""
    return weight.view(-1, 2, head_size // 2, weight.shape[1]).transpose(1, 2).flatten(0, 2)
