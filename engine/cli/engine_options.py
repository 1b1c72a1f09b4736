"""The flags of every subcommand that loads a model."""

import argparse
from dataclasses import fields
from typing import Any

from engine import config
from engine.cli.command_line import json_value, size
from engine.common.vllm_options import ENGINE_OPTIONS, Settled
from engine.config import EngineConfig, own_options

_OPTIONS = [*(field.name for field in fields(EngineConfig)), *ENGINE_OPTIONS]
_SHORT = {"pipeline_parallel_size": ["-pp"], "data_parallel_size": ["-dp"]}


def add_model_argument(parser: argparse.ArgumentParser, description: str = "a hub id or a folder") -> None:
    """With it comes --config, which may name the model too."""
    parser.add_argument("model", nargs="?", metavar="MODEL", help=description)
    parser.add_argument("--model", dest="named_model", metavar="MODEL", help="another way to give it")
    parser.add_argument("--config", metavar="FILE", help="options in YAML; those on the command line win")


def add_settled_arguments(group: argparse._ArgumentGroup, settled: Settled) -> None:
    """They are left out of --help, where they would look like choices."""
    for name, values in settled.items():
        kind = type(values[0]) if values else str
        how: dict[str, Any] = (
            {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": _number if kind is int else str}
        )
        flags = [f"--{name.replace('_', '-')}", *_SHORT.get(name, ())]
        group.add_argument(*flags, **how, default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def _number(text: str) -> float | str:
    return int(text) if text.isdecimal() else float(text) if text.replace(".", "", 1).isdecimal() else text


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine", argument_default=argparse.SUPPRESS)
    add, switch = group.add_argument, argparse.BooleanOptionalAction
    add("--tensor-parallel-size", "-tp", type=int, metavar="N", help="ranks to split the model over (default: 1)")
    add("--device", choices=config.DEVICES, help="auto takes a GPU where there is one")
    add("--dtype", metavar="|".join(config.DTYPES), help="auto is float32 on a CPU and 16 bits on a GPU")
    add("--quantization", "-q", metavar="|".join(config.QUANTIZATIONS), help="round the weights as they load")
    add("--kv-cache-dtype", metavar="|".join(config.KV_CACHE_DTYPES), help="fp8 holds twice the tokens of 16 bits")
    add("--revision", help="branch, tag or commit of a hub model")
    add("--load-format", choices=config.LOAD_FORMATS, help="dummy makes random weights")
    add("--model-impl", choices=config.MODEL_IMPLS, help="auto runs transformers' modules only where it must")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--max-model-len", type=size, metavar="N", help="longest sequence, in tokens (default: the model's)")
    add("--max-num-seqs", type=int, metavar="N", help="sequences in one step (default: 256)")
    add("--max-num-batched-tokens", type=size, metavar="N", help="tokens in one step (default: 192, on a GPU 8192)")
    add(
        "--gpu-memory-utilization",
        type=float,
        metavar="F",
        help="share of the GPU (0.9), or of free RAM on a CPU (0.5)",
    )
    add("--num-kv-blocks", type=int, metavar="N", help="size the KV cache by hand")
    add("--enable-prefix-caching", action=switch, help="reuse the KV of prompts that start alike (default: on)")
    add("--trim-prefill", action=switch, help="skip work on prompt rows that nothing reads (default: on)")
    add("--swa-bounded-replay", action=switch, help="DeepSeek-V4.1: trim a prompt to one window, which is approximate")
    add("--enforce-eager", action=switch, help="use no CUDA graphs, and on a CPU no replay of decode steps")
    add("--attention-backend", choices=config.ATTENTION_BACKENDS, help="default: native")
    add(
        "--step-timeout",
        type=float,
        metavar="SECONDS",
        help="stop the engine if one step takes longer (default: 300; on a CPU at least 2 for each batched token)",
    )
    add("--enable-lora", action=switch, help="let requests name LoRA adapters")
    add("--max-loras", type=int, metavar="N", help="adapters in one step (default: 1)")
    add("--max-lora-rank", type=int, metavar="N", help="the highest rank of any adapter (default: 16)")
    add("--max-cpu-loras", type=int, metavar="N", help="idle adapters kept in host memory (default: --max-loras)")
    add("--tokenizer", metavar="MODEL", help="take the tokenizer and chat template from here")
    add("--download-dir", metavar="FOLDER", help="the cache of hub models (default: the hub client's)")
    add("--hf-token", nargs="?", const=True, metavar="TOKEN", help="for gated models; $HF_TOKEN is safer")
    add("--hf-overrides", type=json_value, metavar="JSON", help="settings that replace those of config.json")
    add("--generation-config", metavar="auto|vllm|FOLDER", help="vllm leaves out the model's sampling defaults")
    add_settled_arguments(group, ENGINE_OPTIONS)


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of EngineConfig that were given, the model among them."""
    return own_options("The engine", {name: getattr(args, name) for name in _OPTIONS if hasattr(args, name)})
