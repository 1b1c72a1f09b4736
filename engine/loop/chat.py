"""From a conversation and its tools to a request."""

from typing import Any

from engine.loop.intake import Intake
from engine.loop.request import Request
from engine.scheduling.adapters import Adapter
from engine.text import chat


class Chat(chat.Chat):
    def __init__(self, intake: Intake, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._intake = intake

    def prepare(
        self, *arguments: Any, cache_salt: str | None = None, adapter: Adapter | None = None, **options: Any
    ) -> Request:
        return self._intake.prepare_chat(self.prompt(*arguments, **options), cache_salt=cache_salt, adapter=adapter)
