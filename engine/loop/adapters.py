"""From a request's name for an adapter to its weights, and from an adapter to its base."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from weakref import WeakValueDictionary

from engine.checkpoints.adapter import read_adapter
from engine.checkpoints.adapter_config import AdapterConfig
from engine.checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MERGE, ModelFiles
from engine.common.inputs import LoRARequest
from engine.common.sampling_params import check
from engine.config import MAX_LORA_RANK, EngineConfig
from engine.errors import ModelError, RequestError, loading, option
from engine.layers.checkpoint import Checkpoint
from engine.scheduling.adapters import Adapter, AdapterRoom

Hub = Callable[..., ModelFiles]


class AdapterStore:
    """It reads an adapter once, and again when its files have changed. Any thread may call it."""

    def __init__(
        self, config: EngineConfig, room: AdapterRoom | None, hub: Hub, open_base: Callable[[], Checkpoint]
    ) -> None:
        self._room, self._hub = room, hub
        self._base = cache(lambda: None if config.load_format == "dummy" else open_base())
        self._fetched: dict[str, Path] = {}
        self._lock = threading.Lock()
        # Those that a request still holds are found too, however many they are.
        self._known: WeakValueDictionary[object, Adapter] = WeakValueDictionary()
        # The cache's references are all that keeps the most recently used ones alive between requests.
        self._keep_alive = lru_cache(config.max_cpu_loras or config.max_loras)(lambda adapter: adapter)

    def get(self, request: LoRARequest | None) -> Adapter | None:
        if request is None:
            return None
        check.instance("lora_request", request, LoRARequest)
        return self.read(request.lora_name, os.fspath(request.lora_path), "lora_request")

    def read(self, name: str, source: str, parameter: str | None = None) -> Adapter:
        if self._room is None:
            raise RequestError(f"Adapters are off. Start the engine with {option('enable_lora')}.", parameter)
        try:
            return self.read_folder(self._fetched.get(source) or self._find(source))
        except ModelError as error:
            raise RequestError(f"Cannot load the adapter {name!r} from {source}: {error}", parameter) from None

    def read_folder(self, folder: Path) -> Adapter:
        assert self._room is not None
        with self._lock:
            version = _version(folder)
            adapter = self._known[version] = self._known.get(version) or read_adapter(folder, self._room, self._base)
            self._keep_alive(adapter)
        return adapter

    def _find(self, source: str) -> Path:
        files = self._hub(source, tokenizer=False, settings=ADAPTER_CONFIG)
        if not files.is_adapter:
            inside = sorted(path.parent.name for path in files.folder.glob(f"*/{ADAPTER_CONFIG}"))
            cure = f"its subfolder {inside[-1]}" if inside else "the folder that peft's save_pretrained wrote"
            raise ModelError(f"It has no {ADAPTER_CONFIG}. Give {cure}.")
        if files.repository:
            files.fetch_adapter()
            self._fetched[source] = files.folder
        return files.folder


def _version(folder: Path) -> tuple[object, ...]:
    parts: list[object] = []
    for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS):
        with suppress(OSError):
            status = (folder / name).stat()
            parts.append((name, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return tuple(parts)


def base_of(adapter: ModelFiles, config: EngineConfig, hub: Hub, *, tokenizer: bool) -> tuple[ModelFiles, EngineConfig]:
    """For an adapter that was given as the model: the model under it, and options that leave room for it."""
    with loading(config.model):
        settings = AdapterConfig(adapter.folder)
        if settings.highest_rank > MAX_LORA_RANK:
            raise ModelError(f"It has rank {settings.highest_rank}, and the limit is {MAX_LORA_RANK}. {MERGE}")
        adapter.fetch_adapter()
        # As in transformers, a model in the adapter's own folder comes first.
        if os.path.lexists(adapter.folder / "config.json") and adapter.has_weights():
            base = adapter
        elif not settings.base:
            raise ModelError(f"{ADAPTER_CONFIG} names no base model. Set its base_model_name_or_path.")
        else:
            try:
                base = hub(settings.base, settings.revision, tokenizer=tokenizer and not adapter.has_tokenizer)
            except ModelError as error:
                raise ModelError(f"It is an adapter, and its base_model_name_or_path is of no use. {error}") from None
            if base.is_adapter:
                raise ModelError(f"Its base {settings.base} is an adapter too. {MERGE}")
    return base, replace(config, enable_lora=True, max_lora_rank=max(config.max_lora_rank, settings.highest_rank))
