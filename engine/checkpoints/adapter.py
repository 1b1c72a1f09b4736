"""Reads an adapter that PEFT saved, and checks all of it against the model."""

import hashlib
import io
import os
import pickle
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.checkpoints.adapter_config import AdapterConfig
from engine.checkpoints.diagnosis import check_file
from engine.checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MERGE, OTHER_SENSES
from engine.errors import ModelError, option
from engine.layers.adapters import target_name
from engine.layers.checkpoint import FLOATS, Checkpoint
from engine.scheduling.adapters import Adapter, AdapterRoom, Target

MAX_FILE_BYTES = 16 * 2**30

_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<path>.+?)"
    r"\.(?:lora_(?P<linear>[AB])\.weight|lora_embedding_(?P<table>[AB])|(?:base_layer\.)?weight)"
)
_EXPERTS = re.compile(r"\.(experts|input_linear|output_linear)\.")
_OTHER_MODEL = "Use it with the model that it was trained on."
_COMPARED_AT_ONCE = 2**24


def read_adapter(folder: Path, room: AdapterRoom, open_base: Callable[[], Checkpoint | None]) -> Adapter:
    """`open_base` gives None where the model's weights are made up."""
    config, dtype = AdapterConfig(folder), getattr(torch, room.dtype)
    pairs: dict[str, dict[str, Tensor]] = {}
    for key, tensor in _tensors(folder).items():
        match = _KEY.fullmatch(key)
        name = target_name(match["path"] if match else key)
        if name in room.idle or re.match(rf"({OTHER_SENSES})\.", name):
            continue
        if _EXPERTS.search(key):
            raise ModelError(f"It changes experts ({key}), and an adapter on those is not supported. {MERGE}")
        side, target = match and (match["linear"] or match["table"]), room.targets.get(name)
        if not match or not (side or (target and target.kind != "linear")):
            raise ModelError(f"Its weights hold {key}, which is not a LoRA matrix. {MERGE}")
        if target is None or (side and bool(match["table"]) != (target.kind == "table")):
            raise ModelError(f"It changes {match['path']}, and this model has no such matrix to adapt. {_OTHER_MODEL}")
        if tensor.dtype not in FLOATS:
            raise ModelError(f"{key} has the type {tensor.dtype}. Save the adapter in float32 or 16 bits.")
        if side:
            pairs.setdefault(match["path"], {})[side] = tensor
        else:
            _check_unchanged(key, tensor, target, open_base())
    if not pairs:
        raise ModelError("Its weights hold no LoRA matrix of a language model. Save the adapter again.")

    factors = {target_name(path): _factors(path, pair, config, room, dtype) for path, pair in pairs.items()}
    if len(factors) < len(pairs):
        raise ModelError("Its weights hold one matrix under two names. Save the adapter again.")
    _check_depth(factors, config, room)
    digest = hashlib.sha256()
    for name, (down, up) in sorted(factors.items()):
        for part in (f"{name} {len(down)} ".encode(), down.data, up.data):
            digest.update(part)
    return Adapter(digest.digest(), factors)


def weights_file(folder: Path) -> Path:
    if not (path := next((folder / name for name in ADAPTER_WEIGHTS if os.path.lexists(folder / name)), None)):
        raise ModelError(f"It has neither {' nor '.join(ADAPTER_WEIGHTS)}. Copy or download its weights too.")
    return path


def _tensors(folder: Path) -> dict[str, Tensor]:
    """The file is not mapped, since a trainer that rewrote it meanwhile would end this process with SIGBUS."""
    check_file(path := weights_file(folder))
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {MAX_FILE_BYTES // 2**30} GiB")
        if path.suffix == ".safetensors":
            return safetensors.torch.load(path.read_bytes())
        content = torch.load(io.BytesIO(path.read_bytes()), map_location="cpu", weights_only=True)
        if not isinstance(content, dict) or not all(type(k) is str and torch.is_tensor(v) for k, v in content.items()):
            raise ValueError("it is not a dictionary of tensors")
        for key, tensor in content.items():
            if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
                raise ValueError(f"{key} is sparse, or was saved without its values")
    except pickle.UnpicklingError:
        raise ModelError(f"{path.name} is damaged, or holds more than tensors. Save it as safetensors.") from None
    except Exception as error:  # A damaged pickle fails in any way, even an assertion.
        raise ModelError(f"{path.name} cannot be read: {error}. Save or download the adapter again.") from None
    return content


def _factors(
    path: str, pair: dict[str, Tensor], config: AdapterConfig, room: AdapterRoom, dtype: torch.dtype
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    target, rank = room.targets[target_name(path)], config.rank(path)
    for side, shape in (("A", (rank, target.inputs)), ("B", (target.outputs, rank))):
        if side not in pair:
            raise ModelError(f"Its weights lack lora_{side} of {path}. Save the adapter again.")
        if pair[side].shape != shape:
            raise ModelError(
                f"lora_{side} of {path} has the shape {tuple(pair[side].shape)}, but this model and the rank in "
                f"{ADAPTER_CONFIG} imply {shape}. {_OTHER_MODEL}"
            )
    if rank > room.max_rank:
        raise ModelError(
            f"{path} has rank {rank}, and the limit is {room.max_rank}. "
            f"Raise {option('max_lora_rank')} to {config.highest_rank}."
        )
    down, up = pair["A"].detach().to(dtype), (pair["B"].detach().float().T * config.scale(path)).to(dtype)
    if not (down.isfinite().all() and up.isfinite().all()):
        raise ModelError(
            f"The matrices of {path} hold NaN or an infinity in {room.dtype}. "
            "Use a wider dtype, or a checkpoint from before the training diverged."
        )
    return _bytes(down), _bytes(up)


def _check_depth(names: Iterable[str], config: AdapterConfig, room: AdapterRoom) -> None:
    """Every matrix of an adapter for a shallower model of the same width would fit."""
    last = max(map(_layer, names))
    for name in room.targets:
        if _layer(name) > last and name.rpartition(".")[2] in config.in_every_layer:
            raise ModelError(
                f"Its target_modules include {name}, but its weights end before that layer. {_OTHER_MODEL}"
            )


def _layer(name: str) -> int:
    return next((int(level) for level in name.split(".") if level.isdecimal()), -1)


def _bytes(matrix: Tensor) -> NDArray[np.uint8]:
    return matrix.flatten().contiguous().view(torch.uint8).view(len(matrix), -1).numpy()


def _check_unchanged(key: str, copy: Tensor, target: Target, base: Checkpoint | None) -> None:
    """PEFT saves the embeddings beside an adapter for them, and would load them over the model's own."""
    shape = (target.inputs, target.outputs) if target.kind == "table" else (target.outputs, target.inputs)
    if copy.shape != shape:
        raise ModelError(
            f"{key} has the shape {tuple(copy.shape)}, and the model's has {shape}. "
            f"Added tokens are not supported. {MERGE}"
        )
    if base is None:
        return
    if (stored := base.describe(target.stored)) is None or stored.dtype not in FLOATS:
        raise ModelError(
            f"{key} is a copy of a matrix that this model stores quantised, so the two cannot be compared. "
            "If it was not trained, save the adapter with save_embedding_layers=False."
        )
    step = max(1, _COMPARED_AT_ONCE // shape[1])
    for start in range(0, len(copy), step):
        theirs = copy[start : start + step].float()
        ours = torch.empty_like(theirs)
        base.read(target.stored, shape, (slice(start, start + len(ours)),), ours)
        # The model may have been rounded to 16 bits for the training.
        if not torch.allclose(theirs, ours, rtol=2**-8, atol=1e-7):
            raise ModelError(f"{key} differs from the model's own, and whole matrices are not supported. {MERGE}")
