"""The supported architectures, by the `model_type` in config.json."""

from collections.abc import Callable
from typing import Any

from engine.layers.decoder import Decoder
from engine.layers.weights import Weights
from engine.models.deepseek import Deepseek
from engine.models.gemma2 import Gemma2
from engine.models.gemma3 import Gemma3
from engine.models.gemma4 import Gemma4, Gemma4Unified
from engine.models.gpt2 import GPT2
from engine.models.granite_moe import GraniteMoe
from engine.models.llama import Llama, Ministral, Mistral, Qwen2, Qwen3
from engine.models.mixtral import Mixtral
from engine.models.opt import OPT
from engine.models.qwen3_moe import Qwen3Moe

# Each is built from its transformers config, its weights and the longest sequence it must serve.
ARCHITECTURES: dict[str, Callable[[Any, Weights, int], Decoder]] = {
    "deepseek_v41": Deepseek,
    "deepseek_v41_text": Deepseek,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "gemma4_unified_text": Gemma4Unified,
    "gpt2": GPT2,
    "granitemoe": GraniteMoe,
    "llama": Llama,
    "ministral": Ministral,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "opt": OPT,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
}
