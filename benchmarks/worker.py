"""One side of `bench --against`: answers each line of its input from the installed wheel, with a time or with tokens.

It also runs on the wheels of old commits, so it uses only what the first release made public.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from engine import LLM, SamplingParams

# SmolLM2-135M's layers, fewer of them, and a head that keeps its share of the work.
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 10_240,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
# Requests, prompt tokens and output tokens. Each takes so short a time that both sides meet the same machine.
WORKLOADS = {"decode": (1, 2, 20), "batch": (16, 2, 4), "prefill": (1, 128, 1)}


def clock() -> float:
    """Seconds, without those that this thread spent waiting for a core. Unlike CPU time, it counts a sleep."""
    waited = Path("/proc/thread-self/schedstat").read_text().split()[1]
    return time.perf_counter() - int(waited) / 1e9


def measure(llm: LLM, workload: str, ids: random.Random) -> float:
    requests, prompt_length, output_length = WORKLOADS[workload]
    prompts = [{"prompt_token_ids": ids.choices(range(100, 10_000), k=prompt_length)} for _ in range(requests)]
    params = SamplingParams(temperature=0, max_tokens=output_length, ignore_eos=True)
    start = clock()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = clock() - start
    if [len(result.outputs[0].token_ids) for result in results] != [output_length] * requests:
        raise RuntimeError("A run produced other lengths than its workload asks for.")
    return seconds


def save_seeded(folder: Path) -> None:
    """Dummy weights may differ between commits. numpy keeps this generator's numbers the same in every release."""
    size, inner, kv, vocab, layers = 256, 512, 128, 1024, 4
    config = {"hidden_size": size, "intermediate_size": inner, "vocab_size": vocab, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(MODEL | config | heads))
    layer = {
        **{f"self_attn.{name}_proj": (size if name in "qo" else kv, size) for name in "qkvo"},
        **{f"mlp.{name}_proj": (size, inner) if name == "down" else (inner, size) for name in ("gate", "up", "down")},
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (size,)),
    }
    shapes = {"model.embed_tokens": (vocab, size), "lm_head": (vocab, size), "model.norm": (size,)}
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    normal = np.random.RandomState(0).normal
    tensors = {f"{name}.weight": normal(len(shape) == 1, 0.1, shape).astype("f4") for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")


def completions() -> dict[str, list[list[tuple[int, float]]]]:
    """Tokens and their log-probabilities, for each way to run the same prompts."""
    prompts = [{"prompt_token_ids": random.Random(n).choices(range(1024), k=n)} for n in (1, 5, 17, 33, 70, 200)]
    ways = {"greedy": ("float32", 0), "sampled": ("float32", 1), "greedy in bfloat16": ("bfloat16", 0)}
    made = {}
    with tempfile.TemporaryDirectory() as folder:
        save_seeded(Path(folder))
        for name, (dtype, temperature) in ways.items():
            params = SamplingParams(temperature=temperature, seed=0, max_tokens=32, ignore_eos=True, logprobs=0)
            with LLM(folder, device="cpu", dtype=dtype, skip_tokenizer_init=True, max_num_seqs=16) as llm:
                outputs = [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]
            made[name] = [
                [(token, row[token].logprob) for token, row in zip(each.token_ids, each.logprobs or (), strict=True)]
                for each in outputs
            ]
    return made


def main() -> None:
    """`load` loads the model anew and gets the workloads' names, a name gets seconds, and `completions` gets JSON."""
    replies, sys.stdout = sys.stdout, sys.stderr
    ids, llm = random.Random(0), None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        for request in map(str.strip, sys.stdin):
            if request == "completions":
                print(json.dumps(completions()), file=replies, flush=True)
                continue
            if llm and request != "load":
                print(measure(llm, request, ids), file=replies, flush=True)
                continue
            if llm:
                llm.close()
            llm = LLM(folder, device="cpu", load_format="dummy", skip_tokenizer_init=True, max_num_seqs=16)
            for workload in WORKLOADS:
                measure(llm, workload, ids)
            print(*WORKLOADS, file=replies, flush=True)


if __name__ == "__main__":
    main()
