"""Compiles schemas and grammars with llguidance. Any thread may do so, and none holds up the others."""

import copy
import itertools
import json
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from engine.errors import InstallationError, RequestError
from engine.text import grammar_trial
from engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Source = tuple[str, str]
_KEPT = 64
# Copies of a matcher share its lexer, and take turns at it, so one slow mask holds up the others. Requests are dealt
# this many matchers, or as many as there is time to make.
_MATCHERS, _SPARE_SECONDS = 32, 0.1
# llguidance accepts such a set of tokens at one stroke. Its own sets miss the end of a string with a maxLength.
_LENGTHS = (2, 4, 6, 8, 10, 12, 16, 30, "")
_SLICES = [r"[\x20\x0A\x0D\x09]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in _LENGTHS)]


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        self.size = max(vocab_size, len(tokenizer.wrapped))
        """The bits of a mask."""
        self._vocabulary: LLTokenizer | None = None
        self._compiled: OrderedDict[Source, Iterator[LLMatcher]] = OrderedDict()
        self._loading, self._keeping = threading.Lock(), threading.Lock()

    def warm_up(self) -> None:
        """Reading the vocabulary stops every thread for a second or two, so whoever streams does it at the start."""
        with suppress(RequestError, InstallationError):  # Whoever sends a grammar is told.
            self._load()

    def find(self, source: Source) -> "LLMatcher | None":
        with self._keeping:
            if source not in self._compiled:
                return None
            self._compiled.move_to_end(source)
            return next(self._compiled[source])

    def forget(self, source: Source) -> None:
        """A lexer that has passed its limits fails every later copy of its matcher."""
        with self._keeping:
            self._compiled.pop(source, None)

    def compile(self, source: Source) -> "LLMatcher":
        """A matcher at its start. It is shared, so use a copy."""
        if matcher := self.find(source):
            return matcher
        vocabulary = self._load()
        import llguidance

        grammar = _try_out(source, Path(llguidance.__file__).parents[1])
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matchers: list[LLMatcher] = []
        deadline = time.monotonic() + _SPARE_SECONDS
        while not matchers or (len(matchers) < _MATCHERS and time.monotonic() < deadline):
            matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
            matcher.compute_bitmask()  # It finds a grammar that allows nothing.
            if problem := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
                raise _refusal(problem)
            matchers.append(matcher)
        with self._keeping:
            self._compiled[source] = itertools.cycle(matchers)
            if len(self._compiled) > _KEPT:
                self._compiled.popitem(last=False)
        return matchers[-1]

    def _load(self) -> "LLTokenizer":
        try:
            from llguidance import LLTokenizer
        except ModuleNotFoundError:
            raise InstallationError("Structured output needs llguidance. Run `pip install llguidance`.") from None
        with self._loading:
            if self._vocabulary is None:
                backend = copy.copy(getattr(self._tokenizer.wrapped, "backend_tokenizer", None))
                if backend is None or not self._end_tokens:
                    raise RequestError("Structured output needs a model with a tokenizer.json and an end token.")
                backend.no_padding()
                backend.no_truncation()
                try:
                    self._vocabulary = LLTokenizer(backend.to_str(), self.size, min(self._end_tokens), _SLICES)
                except ValueError as error:
                    raise RequestError(f"Structured output does not work with this tokenizer: {error}.") from None
            return self._vocabulary


def explain(problem: str) -> str:
    """llguidance's message, on one line."""
    words = " ".join(problem.replace("<non-verbose/>", "").split())[:500].rstrip(".")
    return words.replace("NoExtensionBias", "no token can continue it")


def _try_out(source: Source, folder: Path) -> str:
    command = [sys.executable, "-I", "-S", grammar_trial.__file__]
    given = json.dumps([str(folder), *source]).encode()
    # In a session of its own, so that a Ctrl-C that drains a server does not reach it.
    trial = subprocess.run(command, input=given, capture_output=True, check=False, start_new_session=True)
    if trial.returncode or not trial.stdout:
        raise _refusal(
            f"it nests too deeply, or takes over {grammar_trial.CPU_SECONDS} s or "
            f"{grammar_trial.MEMORY_BYTES // 2**30} GiB to compile"
        )
    verdict = json.loads(trial.stdout)
    if "error" in verdict:
        raise _refusal(verdict["error"])
    return str(verdict["grammar"])


def _refusal(problem: str) -> RequestError:
    return RequestError(f"The schema or grammar cannot be used: {explain(problem)}. Mend or simplify it.")
