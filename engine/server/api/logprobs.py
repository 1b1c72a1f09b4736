"""Log-probabilities, in the two shapes that OpenAI gives them."""

import codecs
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from engine.common.outputs import Logprob, Logprobs
from engine.text.tokenizer import Tokenizer

# OpenAI's stand-in for minus infinity, which JSON cannot hold.
_IMPOSSIBLE = -9999.0
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies write a visible byte as itself, and the others, in order, from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
_BYTE_OF |= {chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}


class Spelling(NamedTuple):
    text: str
    data: bytes
    special: bool


@functools.cache
def _spelling(tokenizer: Tokenizer, token: int) -> Spelling:
    """As OpenAI writes it: a token that is only part of a character reads `bytes:\\xe2\\x80`."""
    data = (text := tokenizer.piece(token)).encode()
    if "\ufffd" in text:
        if match := _BYTE_TOKEN.fullmatch(entry := tokenizer.wrapped.convert_ids_to_tokens(token)):
            data = bytes.fromhex(match[1])
        elif set(entry) <= _BYTE_OF.keys():
            data = bytes(_BYTE_OF[letter] for letter in entry)
    if data != text.encode():
        text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
    return Spelling(text, data, token in tokenizer.added_tokens and tokenizer.added_tokens[token].special)


class Offsets:
    """Where each token starts in a choice's text."""

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool) -> None:
        self._tokenizer, self._skip_special_tokens = tokenizer, skip_special_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._position = 0

    def of_prompt(self, tokens: Iterable[int], text: str) -> Iterator[int]:
        for token in tokens:
            yield min(self._position, len(text))
            spelling = _spelling(self._tokenizer, token)
            piece = self._decoder.decode(spelling.data)
            if not text.startswith(piece, self._position):
                # The tokenizer added something: a start token, or a space before the first word.
                piece = "" if spelling.special else piece.removeprefix(" ")
            self._position += len(piece)
        self._position = len(text)

    def of_output(self, tokens: Iterable[int]) -> Iterator[int]:
        for token in tokens:
            yield self._position
            spelling = _spelling(self._tokenizer, token)
            if not (spelling.special and self._skip_special_tokens):
                self._position += len(self._decoder.decode(spelling.data))


def for_completion(
    tokenizer: Tokenizer, tokens: list[int], entries: list[Logprobs | None], offsets: list[int], top: int
) -> dict[str, Any]:
    """Each token's alternatives are the `top` likeliest, and the token itself."""

    def alternatives(token: int, entry: Logprobs) -> dict[str, float]:
        # Least likely first, so that of two tokens that read alike, the likelier has the last word.
        listed = reversed([*_likeliest(entry, top), token])
        return dict(reversed({_spelling(tokenizer, other).text: _finite(entry[other]) for other in listed}.items()))

    pairs = list(zip(tokens, entries, strict=True))
    return {
        "tokens": [_spelling(tokenizer, token).text for token in tokens],
        "token_logprobs": [entry and _finite(entry[token]) for token, entry in pairs],
        "top_logprobs": [entry and alternatives(token, entry) for token, entry in pairs],
        "text_offset": offsets,
    }


def for_chat(tokenizer: Tokenizer, tokens: list[int], entries: list[Logprobs], top: int) -> dict[str, Any]:
    def describe(token: int, entry: Logprobs) -> dict[str, Any]:
        spelling = _spelling(tokenizer, token)
        return {"token": spelling.text, "logprob": _finite(entry[token]), "bytes": list(spelling.data)}

    content = [
        describe(token, entry) | {"top_logprobs": [describe(other, entry) for other in _likeliest(entry, top)]}
        for token, entry in zip(tokens, entries, strict=True)
    ]
    return {"content": content, "refusal": None}


def for_prompt(tokens: list[int], entries: list[Logprobs | None], top: int) -> list[Any]:
    """vLLM's shape, for its `prompt_logprobs`."""

    def describe(score: Logprob) -> dict[str, Any]:
        return {"logprob": _finite(score), "rank": score.rank, "decoded_token": score.decoded_token}

    return [
        entry and {other: describe(entry[other]) for other in (token, *_likeliest(entry, top))}
        for token, entry in zip(tokens, entries, strict=True)
    ]


def _likeliest(entry: Logprobs, count: int) -> list[int]:
    return sorted(entry, key=lambda token: entry[token].rank)[:count]


def _finite(score: Logprob) -> float:
    return score.logprob if score.logprob > _IMPOSSIBLE else _IMPOSSIBLE
