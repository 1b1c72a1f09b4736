"""The program that runs llguidance, apart from the engine.

llguidance cannot be interrupted, has no limit in bytes, and can overflow its stack. So this program reads the
vocabulary once, and forks a worker for each request, which the kernel can slow down or end alone. It imports nothing of
the engine, so that it starts in milliseconds and a fork is cheap.
"""

import ctypes
import gc
import json
import math
import mmap
import os
import resource
import runpy
import select
import signal
import socket
import struct
import sys
import time
from array import array
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

CPU_SECONDS, CPU_SECONDS_A_MASK = 5, 0.025
"""A worker has the first to compile, and again for masks, of which each gives back the second."""
OWN_BYTES, POOLED_BYTES = 16 * 2**20, 2 * 2**30
"""Each worker may hold the first. What all hold beyond that may add up to the second."""

HEADER = struct.Struct("iq")
"""Of an answer: its completion's index, and the bytes that the worker holds. A mask follows, or a failure's text."""
START, FAILED = -1, -2
"""In place of an index. A question is a list of indices and their tokens, in which START begins a new request."""
MESSAGE_BYTES = 2**17

# A worker that uses more CPU than this to start, and then for each mask, is costly for the time being.
_FREE_SECONDS, _FREE_SECONDS_A_MASK = 0.1, 0.005
_NICE, _NICEST, _WEIGHT_A_NICE_LEVEL = 5, 19, 1.25
_WATCH_MILLISECONDS = 100
# llguidance accepts such a set of tokens at one stroke. Its own sets miss the end of a string with a maxLength.
_LENGTHS = (2, 4, 6, 8, 10, 12, 16, 30, "")
_SLICES = [r"[\x20\x0A\x0D\x09]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in _LENGTHS)]
# Its own limits in mid-output stand in for time and memory, and would fail grammars that keep to ours.
_UNLIMITED = dict.fromkeys(("max_items_in_row", "step_lexer_fuel", "step_max_items", "max_lexer_states"), 2**30)

_libc = ctypes.CDLL(None)


def drafted(index: int) -> int:
    """The index under which a completion's drafts go, and back. They count only until the end of their question."""
    return FAILED - 1 - index


class _Vocabulary:
    """A tokenizer as llguidance wraps one. Its own would force text that spells a special token as that token."""

    bos_token_id = None

    def __init__(self, tokenizer: str, size: int, end_tokens: list[int]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.end_tokens, self.eos_token_id = end_tokens, end_tokens[0]
        self._plain = LLTokenizer(tokenizer, size, self.eos_token_id, [])
        self.tokens = [self._plain.decode_bytes([token]) for token in range(size)]
        self.special_token_ids = list(filter(self._plain.is_special_token, range(size)))
        # By its path, since importing `engine` would bring the engine's libraries.
        self.refuse_dead_ends = runpy.run_path(str(Path(__file__).with_name("dead_ends.py")))["refuse"]
        self.sliced = LLTokenizer(TokenizerWrapper(self), size, self.eos_token_id, _SLICES)

    def __call__(self, text: bytes) -> list[int]:
        plain, tokens = self._plain, []
        for token in plain.tokenize_bytes(text):
            tokens += plain.greedy_tokenize(plain.decode_str([token])) if plain.is_special_token(token) else [token]
        return tokens


class _Worker:
    """Follows one grammar, for one request after another. A ValueError says why it cannot."""

    def __init__(self, vocabulary: _Vocabulary, channel: socket.socket, source: list[str], free: mmap.mmap) -> None:
        self._vocabulary, self._channel, self._source = vocabulary, channel, source
        self._free = memoryview(free).cast("d")
        self._inherited = _memory("self")
        self._outputs: dict[int, list[int]] = {}
        self._matchers: dict[int, Any] = {}

    def run(self) -> None:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        self._compile()
        if self._matchers[START].compute_bitmask() and not self._matchers[START].is_error():
            self._vocabulary.refuse_dead_ends(self._source, self._vocabulary.sliced)
        self._answer(START, self._matchers[START])
        budget: float = CPU_SECONDS
        while question := array("i", self._channel.recv(MESSAGE_BYTES)):
            used = time.process_time()
            left = max(-_FREE_SECONDS, min(self._free[0] - used, _FREE_SECONDS))
            self._free[0] = used + left + _FREE_SECONDS_A_MASK * len(question) / 2
            signal.setitimer(signal.ITIMER_PROF, min(CPU_SECONDS, budget + CPU_SECONDS_A_MASK * len(question) / 2))
            trials: dict[int, Any] = {}
            for index, token in zip(question[::2], question[1::2], strict=True):
                if index == START:
                    self._outputs, self._matchers = {}, {START: self._matchers[START]}
                    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
                elif index < FAILED:
                    trials[index] = trials.get(index) or self._matchers[drafted(index)].deep_copy()
                    trials[index].consume_tokens([token])
                    self._answer(index, trials[index])
                else:
                    self._outputs.setdefault(index, []).append(token)
                    self._follow(index, [token])
                    self._answer(index, self._matchers[index])
            budget = signal.getitimer(signal.ITIMER_PROF)[0]
            if self._held > self._most:
                signal.setitimer(signal.ITIMER_PROF, 2 * CPU_SECONDS)
                self._compile()

    @property
    def _held(self) -> int:
        return _memory("self") - self._inherited

    def _compile(self) -> None:
        """Most of a matcher's memory is a cache that only grows. Compiling again is the one way to empty it."""
        from llguidance import LLMatcher, LLParserLimits

        self._matchers = {}
        _libc.malloc_trim(0)
        grammar = _grammar(*self._source)
        limits = LLParserLimits(**_UNLIMITED, verbose_errors=False)  # type: ignore[arg-type]
        self._matchers[START] = first = LLMatcher(self._vocabulary.sliced, grammar, log_level=0, limits=limits)
        if problem := first.get_error() or " ".join(first.get_grammar_warnings()):
            raise ValueError(problem)
        for index, tokens in self._outputs.items():
            self._follow(index, tokens)
        self._most = max(OWN_BYTES * 3 // 4, 2 * self._held)

    def _follow(self, index: int, tokens: list[int]) -> None:
        if index not in self._matchers:
            self._matchers[index] = self._matchers[START].deep_copy()
        self._matchers[index].consume_tokens(tokens)

    def _answer(self, index: int, matcher: Any) -> None:
        """A draft that the grammar refuses gets an empty mask."""
        mask = bytearray(matcher.compute_bitmask()[: mask_bytes(len(self._vocabulary.tokens))])
        if matcher.is_error() and index < FAILED:
            self._channel.send(HEADER.pack(index, self._held))
            return
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        # llguidance knows one end token, and a model may have several.
        may_end = matcher.is_accepting()
        for token in self._vocabulary.end_tokens:
            place, bit = divmod(token, 8)
            mask[place] = mask[place] & ~(1 << bit) | may_end << bit
        self._channel.send(HEADER.pack(index, self._held) + mask)


def _grammar(*source: Any) -> str:
    from llguidance import grammar_from

    if len(source) == 2:
        return grammar_from(*source)
    answer = grammar_from(*source[2:])
    inner = json.loads(answer)["grammars"][0] if answer.startswith("{") else {"lark_grammar": answer}
    return json.dumps({"grammars": [{"lark_grammar": source[1]}, inner | {"name": "answer"}]})


def mask_bytes(tokens: int) -> int:
    return -(-tokens // 32) * 4


def _memory(process: int | str) -> int:
    """Resident bytes, less those of files."""
    _, resident, files, *_ = Path(f"/proc/{process}/statm").read_bytes().split()
    return (int(resident) - int(files)) * resource.getpagesize()


def _work(vocabulary: _Vocabulary | str, channel: socket.socket, source: int, free: mmap.mmap) -> None:
    os.nice(_NICE)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_bytes(b"1000")  # Should the machine run short first.
    try:
        if isinstance(vocabulary, str):
            raise ValueError(vocabulary)
        with os.fdopen(source, "rb") as file:
            _Worker(vocabulary, channel, json.load(file), free).run()
    except ValueError as error:
        channel.send(HEADER.pack(FAILED, 0) + str(error)[:2000].encode(errors="replace"))


class _Child(NamedTuple):
    process: int
    free: mmap.mmap
    """Shared with it: the reading of its CPU clock from which on it is costly."""


class _Supervisor:
    """It holds a copy of each worker's channel, and so sees when the engine hangs up."""

    def __init__(self, vocabulary: _Vocabulary | str, control: socket.socket) -> None:
        self._vocabulary, self._control = vocabulary, control
        self._channels: dict[int, socket.socket] = {}
        self._wanted: dict[int, _Child] = {}
        """The worker behind each channel that the engine still holds."""
        self._poll = select.poll()
        self._poll.register(control, select.POLLIN)
        self._cores = sorted(os.sched_getaffinity(0))

    def run(self) -> None:
        self._control.send(b".")  # It is ready.
        due = 0.0
        while True:
            for descriptor, _ in self._poll.poll(_WATCH_MILLISECONDS if self._channels else None):
                if descriptor in self._wanted:
                    self._end(descriptor)
                elif descriptors := socket.recv_fds(self._control, 1, 2)[1]:
                    self._fork(socket.socket(fileno=descriptors[0]), descriptors[1])
                else:
                    return
            if time.monotonic() > due:
                self._reap()
                self._bound_memory()
                with suppress(OSError):  # A sandbox may forbid it.
                    self._share_cores()
                due = time.monotonic() + _WATCH_MILLISECONDS / 1000

    def close(self) -> None:
        for descriptor in list(self._wanted):
            self._end(descriptor)
        for process in self._channels:
            os.waitpid(process, 0)

    def _fork(self, channel: socket.socket, source: int) -> None:
        try:
            free = mmap.mmap(-1, 8)
            struct.pack_into("d", free, 0, _FREE_SECONDS)
            process = os.fork()
        except OSError as error:
            with channel, suppress(OSError):
                channel.send(HEADER.pack(FAILED, 0) + f"no process could be started for it ({error})".encode())
        else:
            if not process:
                try:
                    for other in (self._control, *self._channels.values()):
                        other.close()
                    _work(self._vocabulary, channel, source, free)
                finally:
                    os._exit(0)
            self._channels[process], self._wanted[channel.fileno()] = channel, _Child(process, free)
            self._poll.register(channel, select.POLLHUP)
        os.close(source)

    def _end(self, descriptor: int) -> None:
        self._poll.unregister(descriptor)
        os.kill(self._wanted.pop(descriptor).process, signal.SIGKILL)

    def _reap(self) -> None:
        while self._channels and (ended := os.waitpid(-1, os.WNOHANG)[0]):
            with self._channels.pop(ended) as channel:
                if self._wanted.pop(channel.fileno(), None):
                    self._poll.unregister(channel)

    def _bound_memory(self) -> None:
        own = _memory("self") + OWN_BYTES
        pooled = {descriptor: max(0, _memory(child.process) - own) for descriptor, child in self._wanted.items()}
        while sum(pooled.values()) > POOLED_BYTES:
            self._end(largest := max(pooled, key=pooled.__getitem__))
            del pooled[largest]

    def _share_cores(self) -> None:
        """However many are costly, they keep to half of the cores, and weigh on each about as much as one process."""
        half, busy = self._cores[len(self._cores) // 2 :], []
        for process, free in self._wanted.values():
            state, *fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
            costly = (int(fields[10]) + int(fields[11])) / os.sysconf("SC_CLK_TCK") > struct.unpack("d", free)[0]
            os.sched_setaffinity(process, half if costly else self._cores)
            if costly and state == b"R":
                busy.append(process)
        for process in busy:
            nice = round(math.log(len(busy) / len(half), _WEIGHT_A_NICE_LEVEL))
            if nice > _NICEST + 4:
                os.sched_setscheduler(process, os.SCHED_IDLE, os.sched_param(0))
            os.setpriority(os.PRIO_PROCESS, process, max(nice, os.getpriority(os.PRIO_PROCESS, process)))


def _main() -> None:
    os.setpgrp()  # So that a Ctrl-C that drains a server does not reach it.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    folder, *settings = json.load(sys.stdin)
    sys.path.append(folder)
    vocabulary: _Vocabulary | str
    try:
        vocabulary = _Vocabulary(*settings)
    except ValueError as error:
        vocabulary = f"structured output does not work with this tokenizer: {error}"
    del settings
    _libc.malloc_trim(0)
    gc.freeze()  # A collection in a worker would copy every page.
    supervisor = _Supervisor(vocabulary, socket.socket(fileno=int(sys.argv[1])))
    try:
        supervisor.run()
    finally:
        supervisor.close()
    os._exit(0)


if __name__ == "__main__":
    _main()
