"""Reading parts of tensors from weight files."""

import pickle
import zipfile
import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import ModelError
from engine.models.files import weight_files

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class FileCheckpoint:
    """Files are memory-mapped, so a rank reads only its own share."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, Path | Tensor] = {}
        for path in weight_files(folder):
            try:
                self._tensors.update(_index(path))
            except pickle.UnpicklingError:
                raise ModelError(
                    f"{path} is damaged, or holds more than tensors and could run code. Use safetensors weights."
                ) from None
            except (OSError, SafetensorError, RuntimeError, EOFError, ValueError, KeyError, IndexError) as error:
                raise ModelError(f"{path} cannot be read: {error}. Download the model again.") from None

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._tensors)

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...], out: Tensor) -> None:
        source = self._tensors.get(name)
        if source is None:
            raise ModelError(f"The weights in {self._folder} lack {name}. Do they belong to this config.json?")
        if isinstance(source, Path):
            # One mapping a tensor: the pages of a mapping count as this process's memory until it is closed.
            with safe_open(source, framework="pt") as file:
                source = file.get_tensor(name)
        if source.shape != shape:
            raise ModelError(f"{name} has the shape {tuple(source.shape)}, but config.json implies {shape}.")
        if source.dtype not in _FLOATS:
            raise ModelError(
                f"{name} is quantised to {source.dtype}. Only float32, float16 and bfloat16 are supported."
            )
        out.copy_(source[index])


def _index(path: Path) -> dict[str, Path | Tensor]:
    if path.suffix == ".safetensors":
        with safe_open(path, framework="pt") as file:
            return dict.fromkeys(file.keys(), path)
    # Files from before torch 1.6 are not archives, and cannot be mapped.
    content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if not isinstance(content, dict):
        raise ValueError("it is not a dictionary of tensors")
    return {name: value for name, value in content.items() if isinstance(value, Tensor)}


class DummyCheckpoint:
    """Random weights, for measuring speed. They are the same from run to run."""

    def has_prefix(self, prefix: str) -> bool:
        return True

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...], out: Tensor) -> None:
        generator = torch.Generator(out.device).manual_seed(zlib.crc32(f"{name}{index}".encode()))
        centre = 1.0 if len(shape) == 1 and not name.endswith("bias") else 0.0
        out.uniform_(centre - 0.02, centre + 0.02, generator=generator)
