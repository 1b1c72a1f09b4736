"""The model's tokenizer and chat template."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from engine.common.decoding import as_text
from engine.common.sampling_params import check
from engine.errors import RequestError
from engine.text.limits import TextLimit, bounded_templates
from engine.text.tokenizer_files import load_tokenizer

Messages = Sequence[Mapping[str, Any]]


class Tokenizer:
    def __init__(self, folder: Path, config: Any = None, context: int = 2**20) -> None:
        self.limit = TextLimit(context)
        self.wrapped: Any = load_tokenizer(folder, config)
        self.backend = getattr(self.wrapped, "backend_tokenizer", None)
        self._lead = self.encode("a", add_special_tokens=False)
        self._pieces: dict[int, str] = {}
        # transformers takes its own options and the template's variables in one set of keywords.
        keywords = inspect.signature(self.wrapped.apply_chat_template).parameters
        self._reserved = {"messages", *keywords} - {"tools", "documents"}

    @functools.cached_property
    def added_tokens(self) -> dict[int, Any]:
        """Each has a `content`, and is `special` if `skip_special_tokens` leaves it out."""
        return dict(self.wrapped.added_tokens_decoder)

    def encode(self, text: str, *, add_special_tokens: bool = True, parameter: str = "prompt") -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The text is not valid Unicode at character {error.start}.", parameter) from None
        encode = functools.partial(self.wrapped.encode, add_special_tokens=add_special_tokens, verbose=False)
        self.limit.check(text, encode, parameter)
        return list(encode(text))

    def decode(self, tokens: list[int], *, skip_special_tokens: bool = False) -> str:
        if self.backend is not None:
            return str(self.backend.decode(tokens, skip_special_tokens))
        return str(self.wrapped.decode(tokens, skip_special_tokens, clean_up_tokenization_spaces=False))

    def piece(self, token: int) -> str:
        """A token's text as it reads inside a sentence. Some tokenizers drop a leading space at the start of one."""
        if token not in self._pieces:
            self._pieces[token] = self.decode([*self._lead, token]).removeprefix(self.decode(self._lead))
        return self._pieces[token]

    def render_chat(
        self,
        messages: Messages,
        template: str | None,
        variables: Mapping[str, Any],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        **options: bool,
    ) -> str:
        if template is None and self.wrapped.chat_template is None:
            raise RequestError(
                "This model has no chat template. Use plain completion, or put a chat_template.jinja in its folder.",
                "messages",
            )
        if template is not None and not is_jinja(template):
            check.refuse("chat_template", "the text of a Jinja template", template)
        for name, value in options.items():
            check.flag(name, value)
        if taken := sorted(variables.keys() & (self._reserved | ({"tools"} if tools else set()))):
            raise RequestError(f"chat_template_kwargs may not set {', '.join(taken)}.", "chat_template_kwargs")
        variables = {**variables, "tools": list(tools)} if tools else variables
        plain = [{**message, "content": text_of(message.get("content"))} for message in messages]
        template = template and as_text(template)
        try:
            with bounded_templates():
                text = self.wrapped.apply_chat_template(
                    plain, chat_template=template, tokenize=False, **options, **variables
                )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(f"The chat template refused these messages: {error}", "messages") from None
        return str(text)


def is_jinja(template: object) -> bool:
    """Jinja would take any other text too, such as a file's name, and make that the whole prompt."""
    return isinstance(template, str) and ("{{" in template or "{%" in template)


def text_of(content: object) -> str:
    """A template would print a list of parts as Python does."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, Sequence) and all(
        isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
    ):
        return "\n".join(part["text"] for part in content)
    raise RequestError('Only text is supported: a string, or a list of {"type": "text", "text": ...}.', "messages")
