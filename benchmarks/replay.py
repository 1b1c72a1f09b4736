"""Prefill speed with each form of decoder replay, on DeepSeek-V4.1-Flash's widths and 40 layers.

It has 8 experts and a small Engram, so that it fits one GPU. A token still goes through 6 experts and the shared one.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from engine import LLM
from engine.bench.offline import measure
from engine.bench.workloads import Workload
from engine.layers.compressed_attention import CANDIDATES, CHOSEN
from engine.layers.weights import Weights
from engine.models.deepseek import Deepseek
from engine.models.registry import ARCHITECTURES

# All else is Flash's by default.
SHAPE = {
    "model_type": "deepseek_v41_text",
    "n_routed_experts": 8,
    "engram_vocab_size": 10_000,
    "engram_num_embeddings": [260_000, 260_000],
    "dtype": "bfloat16",
}
LENGTHS = (8192, 32_768)


class LateSplit(Deepseek):
    """Runs all of the last KV-source layer on every row."""

    def __init__(self, config: Any, weights: Weights, max_length: int) -> None:
        super().__init__(config, weights, max_length)
        self.split += 1
        self.carried = (CHOSEN, CANDIDATES)


FORMS: dict[str, tuple[type[Deepseek], dict[str, bool]]] = {
    "off": (Deepseek, {"trim_prefill": False}),
    "exact": (Deepseek, {}),
    "bounded": (Deepseek, {"swa_bounded_replay": True}),
    "bounded, last KV source untrimmed": (LateSplit, {"swa_bounded_replay": True}),
}


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__).parse_args()
    common = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": max(LENGTHS) + 1, "max_num_seqs": 1}
    medians = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPE))
        for name, (model, options) in FORMS.items():
            with (
                mock.patch.dict(ARCHITECTURES, deepseek_v41_text=model),
                LLM(folder, device="cuda", num_kv_blocks=16_384, **common, **options) as llm,
            ):
                for length in LENGTHS:
                    rates = measure(llm, Workload(1, (length, length), (1, 1)), range(length, length + 4))
                    medians[name, length] = rates.median
                    print(f"{name}, {length:,} tokens: {rates}, {rates.median / medians['off', length]:.2f} times off")


if __name__ == "__main__":
    main()
