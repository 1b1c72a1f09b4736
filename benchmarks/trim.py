"""Prefill speed with and without the trim, on a Gemma 4 shape in which 20 of 35 layers share KV."""

import argparse
import tempfile

from transformers import Gemma4TextConfig

from engine import LLM
from engine.bench.offline import measure
from engine.bench.workloads import WORKLOADS

SHAPE = {
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "num_kv_shared_layers": 20,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    # Prefill reads the embedding tables only by row, so small ones save memory and change no ratio.
    "vocab_size": 16_384,
    "vocab_size_per_layer_input": 16_384,
    "dtype": "bfloat16",
}


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.trim", description=__doc__).parse_args()
    medians = {}
    with tempfile.TemporaryDirectory() as folder:
        Gemma4TextConfig.from_dict(SHAPE).save_pretrained(folder)
        for trim in (False, True):
            options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 8192, "max_num_seqs": 16}
            with LLM(folder, trim_prefill=trim, **options) as llm:
                name = "cpu-prefill" if llm.config.device == "cpu" else "gpu-prefill"
                rates = measure(llm, WORKLOADS[name], range(4))
            medians[trim] = rates.median
            print(f"{name}, trim {'on' if trim else 'off'}: {rates}")
    print(f"ratio: {medians[True] / medians[False]:.2f}")


if __name__ == "__main__":
    main()
