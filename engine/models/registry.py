"""The native architectures, by the `model_type` in config.json."""

from engine.models.deepseek import Deepseek, DeepseekWithVision
from engine.models.family import Native
from engine.models.gemma2 import Gemma2
from engine.models.gemma3 import Gemma3, Gemma3WithVision
from engine.models.gemma4 import Gemma4, Gemma4Unified
from engine.models.gpt2 import GPT2
from engine.models.gpt_oss import GptOss
from engine.models.granite_moe import GraniteMoe
from engine.models.llama import Llama, Ministral, Mistral, Qwen2, Qwen3
from engine.models.mixtral import Mixtral
from engine.models.opt import OPT
from engine.models.qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from engine.models.qwen3_moe import Qwen3Moe

ARCHITECTURES: dict[str, type[Native]] = {
    "deepseek_v41": DeepseekWithVision,
    "deepseek_v41_text": Deepseek,
    "gemma2": Gemma2,
    "gemma3": Gemma3WithVision,
    "gemma3_text": Gemma3,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "gemma4_unified_text": Gemma4Unified,
    "gpt2": GPT2,
    "gpt_oss": GptOss,
    "granitemoe": GraniteMoe,
    "llama": Llama,
    "ministral": Ministral,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "opt": OPT,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
}
