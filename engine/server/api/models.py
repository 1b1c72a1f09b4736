"""What clients may name as the model: the base under each of its names, and the adapters."""

import json
import reprlib
import time
from typing import Annotated, Any

from pydantic import Field

from engine.errors import RequestError
from engine.loop.core import Engine
from engine.scheduling.adapters import Adapter
from engine.server.api.errors import ApiError
from engine.server.api.fields import Object, parse
from engine.server.config import MAX_ADAPTERS, LoraModule, ServerConfig


class LoadAdapterBody(Object):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False
    """Replace an adapter of this name."""


class UnloadAdapterBody(Object):
    lora_name: str


class Models:
    """Any thread may read it, and one at a time may change it. A request keeps the adapter that it began with."""

    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self._names, self._store = config.names, engine.adapters
        self._card = {"object": "model", "created": int(time.time()), "owned_by": "pinion"}
        self._card["max_model_len"] = engine.intake.longest_cached
        self._adapters: dict[str, tuple[LoraModule, Adapter]] = {}
        for module in config.lora_modules:
            self._add(module)

    def require(self, name: str | None) -> Adapter | None:
        return None if name is None or name in self._names else self._entry(name)[1]

    def card(self, name: str) -> dict[str, Any]:
        return {"id": name, **self._card} if name in self._names else self._adapter_card(self._entry(name)[0])

    def cards(self) -> list[dict[str, Any]]:
        return [*map(self.card, self._names), *(self._adapter_card(each) for each, _ in list(self._adapters.values()))]

    def load(self, raw: bytes) -> bytes:
        body = parse(LoadAdapterBody, raw)
        name = body.lora_name
        if not name.isprintable():
            raise RequestError("lora_name must be printable.", "lora_name")
        if name in self._names:
            raise RequestError(f"{name!r} is the name of the base model. Choose another.", "lora_name")
        if name in self._adapters and not body.load_inplace:
            raise RequestError(f"{name!r} is already loaded. To replace it, set load_inplace.", "lora_name")
        if name not in self._adapters and len(self._adapters) >= MAX_ADAPTERS:
            raise RequestError(f"The server holds at most {MAX_ADAPTERS} adapters. Unload one first.", "lora_name")
        self._add(LoraModule(name, body.lora_path))
        return json.dumps(self.card(name)).encode()

    def unload(self, raw: bytes) -> bytes:
        name = parse(UnloadAdapterBody, raw).lora_name
        if not self._adapters.pop(name, None):
            message = f"No adapter {reprlib.repr(name)} is loaded. GET /v1/models lists them."
            raise ApiError(404, message, parameter="lora_name", code="model_not_found")
        return json.dumps({"id": name, "object": "model", "deleted": True}).encode()

    def _entry(self, name: str) -> tuple[LoraModule, Adapter]:
        if entry := self._adapters.get(name):
            return entry
        others = " GET /v1/models lists its adapters." if self._adapters else ""
        message = f"The model {reprlib.repr(name)} does not exist. The served name is {self._names[0]!r}.{others}"
        raise ApiError(404, message, parameter="model", code="model_not_found")

    def _adapter_card(self, module: LoraModule) -> dict[str, Any]:
        parent = module.base_model_name or self._names[0]
        return {"id": module.name, **self._card, "root": module.path, "parent": parent}

    def _add(self, module: LoraModule) -> None:
        self._adapters[module.name] = module, self._store.read(module.name, module.path, "lora_path")
