"""vLLM's options for which the engine has no choice to make, each with the values that ask for what it does anyway."""

import reprlib
from collections.abc import Mapping
from typing import Any

from engine.errors import ConfigError, option

Settled = Mapping[str, tuple[object, ...]]

ENGINE_OPTIONS: Settled = {
    "block_size": (16,),
    "config_format": ("auto", "hf"),
    "cpu_offload_gb": (0,),
    "data_parallel_size": (1,),
    "disable_custom_all_reduce": (True,),
    "disable_log_stats": (True,),
    "disable_sliding_window": (False,),
    "distributed_executor_backend": ("mp",),
    "enable_chunked_prefill": (True,),
    # Ranks always hold whole experts, and the results are the same either way.
    "enable_expert_parallel": (True, False),
    "enable_sleep_mode": (False,),
    "fully_sharded_loras": (False,),
    "guided_decoding_backend": ("auto", "guidance"),
    "logprobs_mode": ("raw_logprobs",),
    "lora_dtype": ("auto",),
    "pipeline_parallel_size": (1,),
    "prefix_caching_hash_algo": ("sha256",),
    "runner": ("auto", "generate"),
    "scheduling_policy": ("fcfs",),
    "swap_space": (0,),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto", "hf"),
    # It permits something that the engine never does.
    "trust_remote_code": (True, False),
}
SERVER_OPTIONS: Settled = {
    "api_server_count": (1,),
    "disable_fastapi_docs": (True,),
    "disable_log_requests": (True,),
    "enable_auto_tool_choice": (True,),
    "enable_prompt_tokens_details": (True,),
    "enable_request_id_headers": (True,),
    "response_role": ("assistant",),
}


def without_settled(given: Mapping[str, Any], settled: Settled) -> dict[str, Any]:
    """Refuses any other value by name. None leaves the choice to the engine."""
    for name, values in settled.items():
        if (value := given.get(name)) is not None and value not in values:
            others = "".join(f", or give {each!r}" for each in values)
            raise ConfigError(f"{option(name)} cannot be {reprlib.repr(value)} in this engine. Leave it out{others}.")
    return {name: value for name, value in given.items() if name not in settled}
