"""Reading parts of tensors from weight files."""

import logging
import math
import pickle
import re
import zipfile
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from engine.checkpoints.diagnosis import check_file
from engine.checkpoints.dummy import DummyCheckpoint
from engine.checkpoints.files import MERGE, OTHER_SENSES, weight_files
from engine.checkpoints.quantisation import Quantisation, choose_quantisation
from engine.config import EngineConfig
from engine.errors import ModelError
from engine.layers.checkpoint import FLOATS, Scheme

# The last three are beside tensors that hold all experts.
_QUANTISED_TENSORS = (
    ".qweight",
    ".weight_packed",
    ".weight_scale",
    ".weight_scale_inv",
    ".scale",
    "_scale",
    "_scale_inv",
    "_blocks",
)
_LEAST_WINDOW_BYTES, _MOST_WINDOW_BYTES = 4 * 2**20, 128 * 2**20
_WINDOWS_A_FILE = 32
_MOST_NAMED = 8
# What older releases of transformers saved and now compute, and scales for a KV cache narrower than the model's type.
_CHANGES_NOTHING = re.compile(
    r"\.(rotary_emb\.(inv_freq|cos_cached|sin_cached)|(attn|attention)\.(masked_)?bias|position_ids)$"
    r"|\._extra_state$"  # Transformer Engine's bookkeeping beside a layer.
    r"|\.(q|k|v|kv|prob)_(scale|zero_point)$"
    rf"|^(model\.)?({OTHER_SENSES}|mtp\w*)\."
)
_HEADS = {"lm_head", "head", "embed_out"}

logger = logging.getLogger(__name__)


class _WeightFile:
    """A memory-mapped file. The pages read count as this process's memory, so it is mapped anew now and then."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.window = min(max(_LEAST_WINDOW_BYTES, path.stat().st_size // _WINDOWS_A_FILE), _MOST_WINDOW_BYTES)
        # Files from before torch 1.6 are not archives, and cannot be mapped.
        self._mappable = path.suffix == ".safetensors" or zipfile.is_zipfile(path)
        self._open()

    def tensor(self, name: str, reading: int = 0) -> Tensor:
        """`reading` is how many of its bytes the caller will touch."""
        if self._mappable and self._touched + reading > self.window:
            self._open()
        self._touched += reading
        tensor = self._get(name)
        return tensor if tensor.ndim else tensor[None]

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


class View(NamedTuple):
    """A stored tensor, or a part or the transpose of one, under another name."""

    name: str
    stored: str
    show: Callable[[Tensor], Tensor] = lambda tensor: tensor


class FileCheckpoint:
    """A rank reads only its own share, a piece at a time."""

    def __init__(self, folder: Path, quantisation: Quantisation | None = None) -> None:
        self._quantisation, self.is_quantised = quantisation, False
        self._files: dict[str, _WeightFile] = {}
        self._views: dict[str, View] = {}
        for path in weight_files(folder):
            check_file(path)
            try:
                file = _WeightFile(path)
                self._files.update(dict.fromkeys(file.names, file))
            except pickle.UnpicklingError:
                raise ModelError(
                    f"{path.name} is damaged, or holds more than tensors and could run code. Use safetensors weights."
                ) from None
            except Exception as error:  # A damaged pickle fails in any way, even an assertion.
                raise ModelError(f"{path.name} cannot be read: {error}. Download the model again.") from None
        if adapted := next((name for name in self._files if ".lora_" in name), None):
            raise ModelError(f"Its weights hold an adapter ({adapted}) that was not saved on its own. {MERGE}")
        self._unused = {name for name in self._files if not _CHANGES_NOTHING.search(name)}
        self._sorted = sorted(self._files)

    @property
    def names(self) -> list[str]:
        return self._sorted

    def rename(self, views: Sequence[View]) -> None:
        """From now on it holds these, and nothing else."""
        if twice := [name for name, count in Counter(view.name for view in views).items() if count > 1]:
            raise ModelError(f"The weights hold {twice[0]} under two names. Save the model again.")
        self._views = {view.name: view for view in views}
        self._files = {view.name: self._files[view.stored] for view in views}
        self._unused, self._sorted = {view.name for view in views if view.stored in self._unused}, sorted(self._files)

    def stored_name(self, name: str) -> str:
        return self._views[name].stored if name in self._views else name

    def has_prefix(self, prefix: str) -> bool:
        return any(self._under(prefix))

    def dtype(self, name: str) -> torch.dtype:
        if (dtype := self._find(name).dtype) not in FLOATS:
            raise self._quantised(f"{name} is quantised to {dtype}")
        return dtype

    def describe(self, name: str) -> Tensor | None:
        return torch.empty_like(self._find(name), device="meta") if name in self._files else None

    def scheme(self, layer: str) -> Scheme | None:
        """The tensors say whether a layer is quantised, since makers' lists often spell its name in another way."""
        if not (quantisation := self._quantisation):
            return None
        if quantisation.rounds:
            scheme = quantisation.scheme(layer)
        elif not any(layer + ending in self._files for ending in _QUANTISED_TENSORS):
            scheme = None
        elif not (scheme := quantisation.scheme(layer, quantisation.usual)):
            raise ModelError(
                f"{layer} is stored quantised, but quantization_config leaves it alone. "
                "Use the weights' own config.json."
            )
        self.is_quantised |= scheme is not None
        return scheme

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...], out: Tensor) -> None:
        if out.dtype in FLOATS:
            self.dtype(name)
        if (stored := tuple(self._find(name).shape)) != shape:
            raise ModelError(
                f"{name} has the shape {stored}, but config.json implies {shape}. Use the weights' own config.json."
            )
        self._unused.discard(name)
        step = self._rows_in_window(name)
        for piece, source in zip(out.split(step), self._pieces(name, step, index), strict=False):
            piece.copy_(_staged(source, out) if out.is_cuda else source, non_blocking=True)

    def equal(self, first: str, second: str) -> bool:
        pair = [self.describe(name) for name in (first, second)]
        # Equal codes are not equal weights.
        if any(each is None or each.dtype not in FLOATS for each in pair):
            return False
        if self._find(first).shape != self._find(second).shape:
            return False
        step = max(1, min(map(self._rows_in_window, (first, second))) // 2)
        return all(map(torch.equal, self._pieces(first, step), self._pieces(second, step)))

    def skip(self, prefix: str) -> None:
        self._unused.difference_update(self._under(prefix))

    def account_for_unused(self, *, log: bool) -> None:
        """Once the model is built, refuse what it left unread, unless that lies outside it or past its last layer."""
        used = {part for name in self._files.keys() - self._unused for part in _parts(name)}
        inside: dict[str, None] = {}
        outside: dict[str, None] = {}
        for name in self._sorted:
            if name in self._unused and not self._is_filler(name):
                # A part of which nothing was read is named as a whole.
                part = next((part for part in _parts(name) if part not in used), name)
                idle = re.fullmatch(r"[^.]+|\D+\.\d+", part) and part not in _HEADS
                (outside if idle else inside)[part] = None
        if inside:
            raise ModelError(
                f"The weights hold {_some(inside)}, which config.json gives no place in the model, so its answers "
                "would be wrong. Use the weights' own config.json, or remove these tensors if they are leftovers."
            )
        if log and self._quantisation and not self.is_quantised:
            logger.warning(
                "There is a quantization_config, but no layer is stored quantised. Running them as they are."
            )
        if log and outside:
            logger.warning("config.json leaves these stored weights unused: %s.", _some(outside))

    def _is_filler(self, name: str) -> bool:
        """Tools have stored zeros for the bias of a layer that has none, and for FP8's zero points."""
        return name.endswith((".bias", "_zero_point")) and not self._find(name).float().any()

    def _under(self, prefix: str) -> Iterator[str]:
        """With experts there are too many names to go through them all each time."""
        later = (self._sorted[index] for index in range(bisect_left(self._sorted, prefix), len(self._sorted)))
        return takewhile(lambda name: name.startswith(prefix), later)

    def _rows_in_window(self, name: str) -> int:
        return max(1, self._files[name].window // _row_bytes(self._find(name)))

    def _pieces(self, name: str, step: int, index: tuple[slice, ...] = ()) -> Iterator[Tensor]:
        rows, row_bytes = len(self._find(name)[index]), _row_bytes(self._find(name))
        for start in range(0, rows, step):
            yield self._tensor(name, min(step, rows - start) * row_bytes)[index][start : start + step]

    def _find(self, name: str) -> Tensor:
        if name not in self._files:
            for packed in (name.removesuffix("weight") + "qweight", f"{name}_packed"):
                if packed in self._files:
                    raise self._quantised(f"{packed} is quantised")
            if wrapped := next((stored for stored in self._files if stored.endswith(f".{name}")), None):
                raise ModelError(
                    f"The weights lack {name}, and have {wrapped}. A wrapper such as torch.compile's or a trainer's "
                    "adds such a prefix. Save the model from inside the wrapper."
                )
            raise ModelError(f"The weights lack {name}. Do they belong to this config.json?")
        return self._tensor(name)

    def _tensor(self, name: str, reading: int = 0) -> Tensor:
        view = self._views.get(name) or View(name, name)
        return view.show(self._files[name].tensor(view.stored, reading))

    def _quantised(self, finding: str) -> ModelError:
        if not self._quantisation or self._quantisation.rounds:
            return ModelError(
                f"{finding}, but config.json has no quantization_config. Use the weights' own config.json."
            )
        return ModelError(
            f"{finding}, but it has no scales, or is not a projection, the embedding or the head. Use other weights."
        )


def _staged(source: Tensor, out: Tensor) -> Tensor:
    """All cores fill this pinned copy while the last one travels. The driver would do both in turn, on one core."""
    staged = torch.empty(source.shape, dtype=out.dtype, device="cpu", pin_memory=True).copy_(source)
    torch.cuda.current_stream(out.device).synchronize()  # Or copies would pile up before a slow bus.
    return staged


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(list(names)[:_MOST_NAMED]) + more


def _row_bytes(tensor: Tensor) -> int:
    return max(1, math.prod(tensor.shape[1:])) * tensor.itemsize


def _parts(name: str) -> Iterator[str]:
    """`a`, `a.b` and `a.b.c`."""
    return accumulate(name.split("."), lambda outer, inner: f"{outer}.{inner}")


def open_checkpoint(config: EngineConfig, settings: Any, folder: Path) -> FileCheckpoint | DummyCheckpoint:
    quantisation = choose_quantisation(settings, config.quantization, config.kv_cache_dtype)
    if config.load_format == "dummy":
        routed = any(getattr(settings, name, None) for name in ("num_experts_per_tok", "top_k_experts"))
        return DummyCheckpoint(settings.dtype, quantisation, routed=routed)
    return FileCheckpoint(folder, quantisation)
