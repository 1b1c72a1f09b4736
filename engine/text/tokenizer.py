"""The model's tokenizer."""

import functools
from pathlib import Path
from typing import Any

from engine.errors import RequestError
from engine.text.limits import TextLimit
from engine.text.tokenizer_files import load_tokenizer


class Tokenizer:
    def __init__(self, folder: Path, config: Any = None, context: int = 2**20) -> None:
        self.limit = TextLimit(context)
        self.wrapped: Any = load_tokenizer(folder, config)
        self.backend = getattr(self.wrapped, "backend_tokenizer", None)
        self._lead = self.encode("a", add_special_tokens=False)
        self.piece = functools.cache(self._piece)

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

    def _piece(self, token: int) -> str:
        """A token's text as it reads inside a sentence. Some tokenizers drop a leading space at the start of one."""
        return self.decode([*self._lead, token]).removeprefix(self.decode(self._lead))
