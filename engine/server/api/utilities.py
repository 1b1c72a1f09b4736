"""The routes that take a body and generate nothing."""

import reprlib
from collections import Counter
from typing import Annotated, ClassVar

from pydantic import Field

from engine.common.sampling_params import token_ids
from engine.errors import RequestError
from engine.server.api import limits
from engine.server.api.bodies import Posted
from engine.server.api.chat import Messages, Rendering
from engine.server.api.errors import ApiError
from engine.server.api.fields import Items
from engine.server.api.models import Models
from engine.server.api.replies import Json
from engine.server.config import MAX_ADAPTERS, LoraModule


class TokenizeBody(Posted, Rendering):
    """It has either `prompt` or `messages`."""

    lacking: ClassVar = {"chat_template": (), "documents": ([],)}
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def answer(self, models: Models, _: str = "") -> Json:
        models.require(self.model)
        if self.messages is not None and self.prompt is None:
            text, special = models.chat.render(self.conversation(self.messages)), bool(self.add_special_tokens)
        elif self.prompt is not None and self.model_fields_set.isdisjoint(["messages", *Rendering.model_fields]):
            text, special = self.prompt, self.add_special_tokens is not False
        else:
            raise RequestError("Send either prompt, or messages with the fields of a chat.", "prompt")
        tokens = models.tokenizer.encode(text, add_special_tokens=special)
        names = models.tokenizer.wrapped.convert_ids_to_tokens(tokens) if self.return_token_strs else None
        longest = models.engine.intake.longest_cached
        return {"count": len(tokens), "max_model_len": longest, "tokens": tokens, "token_strs": names}


class DetokenizeBody(Posted):
    model: str | None = None
    tokens: Items[int]

    def answer(self, models: Models, _: str = "") -> Json:
        models.require(self.model)
        token_ids("tokens", self.tokens, models.engine.limits.vocab_size - 1)
        if len(self.tokens) > (most := models.tokenizer.limit.tokens):
            raise RequestError(f"There are {len(self.tokens)} tokens, and the limit is {most}. Send fewer.", "tokens")
        limits.check_spelling(models.tokenizer, Counter(self.tokens), "tokens")
        return {"prompt": models.tokenizer.decode(self.tokens)}


class LoadAdapterBody(Posted):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False
    """Replace an adapter of this name."""

    def answer(self, models: Models, _: str = "") -> Json:
        if not (name := self.lora_name).isprintable():
            raise RequestError("lora_name must be printable.", "lora_name")
        if name in models.names:
            raise RequestError(f"{name!r} is the name of the base model. Choose another.", "lora_name")
        if name in models.adapters and not self.load_inplace:
            raise RequestError(f"{name!r} is already loaded. To replace it, set load_inplace.", "lora_name")
        if name not in models.adapters and len(models.adapters) >= MAX_ADAPTERS:
            raise RequestError(f"The server holds at most {MAX_ADAPTERS} adapters. Unload one first.", "lora_name")
        models.add(LoraModule(name, self.lora_path))
        return models.card(name)


class UnloadAdapterBody(Posted):
    lora_name: str

    def answer(self, models: Models, _: str = "") -> Json:
        if not models.adapters.pop(self.lora_name, None):
            message = f"No adapter {reprlib.repr(self.lora_name)} is loaded. GET /v1/models lists them."
            raise ApiError(404, message, parameter="lora_name", code="model_not_found")
        return {"id": self.lora_name, "object": "model", "deleted": True}
