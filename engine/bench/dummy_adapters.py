"""Random adapters, for measuring speed."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save

from engine.checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from engine.common.inputs import LoRARequest
from engine.errors import writing
from engine.scheduling.adapters import AdapterRoom


@contextmanager
def dummy_adapters(room: AdapterRoom, count: int) -> Iterator[list[LoRARequest]]:
    with TemporaryDirectory(prefix="engine-") as folder:
        with writing(Path(folder).parent, "set TMPDIR elsewhere"):
            adapters = [_save(room, Path(folder, f"dummy-{number}"), number) for number in range(1, count + 1)]
        yield adapters


def _save(room: AdapterRoom, folder: Path, number: int) -> LoRARequest:
    """It has the highest rank on every linear layer but the head, and is saved as PEFT would."""
    generator, tensors = torch.Generator().manual_seed(number), {}
    for name, target in room.targets.items():
        if target.kind == "linear":
            for side, shape in (("A", (room.max_rank, target.inputs)), ("B", (target.outputs, room.max_rank))):
                factor = torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.02, 0.02, generator=generator)
                tensors[f"base_model.model.{name}.lora_{side}.weight"] = factor
    folder.mkdir()
    (folder / ADAPTER_WEIGHTS[0]).write_bytes(save(tensors))
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"r": room.max_rank, "lora_alpha": room.max_rank}))
    return LoRARequest(folder.name, number, folder)
