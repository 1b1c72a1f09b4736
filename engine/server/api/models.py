"""What is served: the base model under each of its names, its adapters, and its chat template."""

import reprlib
import time
from typing import Any

from jinja2 import TemplateSyntaxError

from engine.errors import ConfigError, RequestError
from engine.loop.core import Engine
from engine.scheduling.adapters import Adapter
from engine.server.api.errors import ApiError
from engine.server.config import MAX_CHOICES, LoraModule, ReplyConfig
from engine.text.chat import Chat, Conversation


class Models:
    """Any thread may read it, and one at a time may change it. A request keeps the adapter that it began with."""

    def __init__(self, engine: Engine, config: ReplyConfig, max_choices: int = MAX_CHOICES) -> None:
        self.engine, self.names, self.max_choices = engine, config.names, max_choices
        self.tokenizer = engine.model.need_tokenizer()
        self.chat = Chat(self.tokenizer, config.chat_template, config.tool_call_parser, config.reasoning_parser)
        try:  # It is free to refuse this conversation, but it must compile.
            self.chat.render(Conversation([{"role": "user", "content": "Hello"}]))
        except RequestError as error:
            if config.chat_template and isinstance(cause := error.__cause__, TemplateSyntaxError):
                raise ConfigError(f"--chat-template is not valid Jinja, on line {cause.lineno}: {cause}") from None
        self._card = {"object": "model", "created": int(time.time()), "owned_by": "pinion"}
        self._card["max_model_len"] = engine.intake.longest_cached
        self.adapters: dict[str, tuple[Adapter, dict[str, Any]]] = {}
        """Each with its card."""
        for module in config.lora_modules:
            self.add(module)

    def add(self, module: LoraModule) -> None:
        card = {"id": module.name, **self._card, "root": module.path, "parent": module.base_model_name or self.names[0]}
        self.adapters[module.name] = self.engine.model.adapters.read(module.name, module.path, "lora_path"), card

    def require(self, name: str | None) -> Adapter | None:
        return None if name is None or name in self.names else self._entry(name)[0]

    def card(self, name: str) -> dict[str, Any]:
        return {"id": name, **self._card} if name in self.names else self._entry(name)[1]

    def cards(self) -> list[dict[str, Any]]:
        return [*map(self.card, self.names), *(card for _, card in list(self.adapters.values()))]

    def _entry(self, name: str) -> tuple[Adapter, dict[str, Any]]:
        if entry := self.adapters.get(name):
            return entry
        others = " GET /v1/models lists its adapters." if self.adapters else ""
        message = f"The model {reprlib.repr(name)} does not exist. The served name is {self.names[0]!r}.{others}"
        raise ApiError(404, message, parameter="model", code="model_not_found")
