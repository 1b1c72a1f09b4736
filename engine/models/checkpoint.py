"""Reading parts of tensors from weight files."""

import math
import pickle
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import ModelError
from engine.models.files import weight_files

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_LEAST_WINDOW_BYTES = 4 * 2**20
_WINDOWS_A_FILE = 32


class _WeightFile:
    """A memory-mapped file. The pages read count as this process's memory, so it is mapped anew now and then."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.window = max(_LEAST_WINDOW_BYTES, path.stat().st_size // _WINDOWS_A_FILE)
        # Files from before torch 1.6 are not archives, and cannot be mapped.
        self._mappable = path.suffix == ".safetensors" or zipfile.is_zipfile(path)
        self._open()

    def tensor(self, name: str, reading: int = 0) -> Tensor:
        """`reading` is how many of its bytes the caller will touch."""
        if self._mappable and self._touched + reading > self.window:
            self._open()
        self._touched += reading
        return self._get(name)

    def _open(self) -> None:
        self._touched = 0
        self._get: Callable[[str], Tensor]
        if self._path.suffix == ".safetensors":
            file = safe_open(self._path, framework="pt")
            self.names, self._get = file.keys(), file.get_tensor  # type: ignore[no-untyped-call]
            return
        content = torch.load(self._path, map_location="cpu", weights_only=True, mmap=self._mappable)
        if not isinstance(content, dict):
            raise ValueError("it is not a dictionary of tensors")
        self.names = [name for name, value in content.items() if isinstance(value, Tensor)]
        self._get = content.__getitem__


class FileCheckpoint:
    """A rank reads only its own share, a piece at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, _WeightFile] = {}
        for path in weight_files(folder):
            try:
                file = _WeightFile(path)
                self._files.update(dict.fromkeys(file.names, file))
            except pickle.UnpicklingError:
                raise ModelError(
                    f"{path} is damaged, or holds more than tensors and could run code. Use safetensors weights."
                ) from None
            except (OSError, SafetensorError, RuntimeError, EOFError, ValueError, KeyError, IndexError) as error:
                raise ModelError(f"{path} cannot be read: {error}. Download the model again.") from None

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._files)

    def dtype(self, name: str) -> torch.dtype:
        return self._find(name).dtype

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...], out: Tensor) -> None:
        if (stored := tuple(self._find(name).shape)) != shape:
            raise ModelError(
                f"{name} has the shape {stored}, but config.json implies {shape}. Use the weights' own config.json."
            )
        file, row_bytes = self._files[name], max(1, math.prod(shape[1:])) * self.dtype(name).itemsize
        step = max(1, file.window // row_bytes)
        for start in range(0, len(out), step):
            piece = out[start : start + step]
            piece.copy_(file.tensor(name, len(piece) * row_bytes)[index][start : start + step])

    def _find(self, name: str) -> Tensor:
        if name not in self._files:
            raise ModelError(f"The weights in {self._folder} lack {name}. Do they belong to this config.json?")
        tensor = self._files[name].tensor(name)
        if tensor.dtype not in _FLOATS:
            raise ModelError(
                f"{name} is quantised to {tensor.dtype}. Only float32, float16 and bfloat16 are supported."
            )
        return tensor


class DummyCheckpoint:
    """Random weights, for measuring speed. They are the same from run to run."""

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self._dtype = dtype if dtype in _FLOATS else torch.float32

    def dtype(self, name: str) -> torch.dtype:
        return self._dtype

    def has_prefix(self, prefix: str) -> bool:
        return True

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...], out: Tensor) -> None:
        generator = torch.Generator(out.device).manual_seed(zlib.crc32(f"{name}{index}".encode()))
        centre = 1.0 if len(shape) == 1 and not name.endswith("bias") else 0.0
        out.uniform_(centre - 0.02, centre + 0.02, generator=generator)
