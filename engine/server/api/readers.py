"""From the bytes of a body to what will answer it. Any thread may call these."""

import json

from engine.loop.core import Engine
from engine.server.api import bodies
from engine.server.api.logprobs import Vocabulary
from engine.server.api.models import Models
from engine.server.api.replies import ChatReply, CompletionReply, Reply
from engine.server.api.translate import Translator
from engine.server.config import ServerConfig


class Readers:
    def __init__(self, engine: Engine, config: ServerConfig, max_choices: int) -> None:
        self.models = Models(engine, config)
        self._translator = Translator(
            engine, config.chat_template, max_choices, config.tool_call_parser, config.reasoning_parser
        )
        self._vocabulary = Vocabulary(self._translator.tokenizer)

    def completion(self, raw: bytes) -> Reply:
        body = bodies.parse(bodies.CompletionBody, raw)
        adapter = self.models.require(body.model)
        return CompletionReply(body, self._translator.completion(body, adapter), self._vocabulary)

    def chat(self, raw: bytes) -> Reply:
        body = bodies.parse(bodies.ChatBody, raw)
        adapter = self.models.require(body.model)
        return ChatReply(body, self._translator.chat(body, adapter), self._vocabulary)

    def tokenize(self, raw: bytes) -> bytes:
        body = bodies.parse(bodies.TokenizeBody, raw)
        self.models.require(body.model)
        return json.dumps(self._translator.tokenize(body)).encode()

    def detokenize(self, raw: bytes) -> bytes:
        body = bodies.parse(bodies.DetokenizeBody, raw)
        self.models.require(body.model)
        return json.dumps(self._translator.detokenize(body)).encode()
