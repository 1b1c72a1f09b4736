"""The engine's side of `grammar_program`: it starts workers, and keeps some for the next request."""

import copy
import importlib.util
import json
import os
import resource
import select
import socket
import subprocess
import sys
import threading
import time
import weakref
from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from engine.errors import InstallationError, RequestError
from engine.text import grammar_program
from engine.text.grammar_program import CPU_SECONDS, FAILED, HEADER, MESSAGE_BYTES, POOLED_BYTES, START, mask_bytes
from engine.text.tokenizer import Tokenizer

Source = tuple[str, ...]

MOST_COMPILING = 32
_CROWDED_SECONDS = 2
"""How long a compilation may last while another waits for its place."""
_KNOWN = 256
_IDLE_WORKERS, _IDLE_BYTES = 32, 256 * 2**20
_TOO_COSTLY = f"it nests too deeply, or takes over {CPU_SECONDS} s of CPU or {POOLED_BYTES // 2**30} GiB"


class GrammarError(Exception):
    """Why a worker has ended, as part of a sentence."""


class Worker:
    """The channel to a process that follows one grammar. Hanging up ends the process."""

    def __init__(self, source: Source, channel: socket.socket, width: int) -> None:
        self.source, self._channel, self._most = source, channel, HEADER.size + max(width, MESSAGE_BYTES // 16)
        self.fileno = channel.fileno
        self.first_mask = b""
        self.memory = 0
        self.owed = 1
        """Answers still to come. A question is put only when there are none, so that neither side can block."""
        self._owner = os.getpid()

    def ask(self, question: list[int]) -> None:
        self.owed += len(question) // 2 - question[::2].count(START)
        with suppress(OSError):  # `answers` tells of its end.
            self._channel.send(array("i", question), socket.MSG_NOSIGNAL)

    def answers(self) -> Iterator[tuple[int, bytes]]:
        """Those that have come: a completion's index, and its next mask."""
        while self.owed:
            try:
                message = self._channel.recv(self._most, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except OSError:
                message = b""
            if not message:
                raise GrammarError(_TOO_COSTLY)
            (index, self.memory), body = HEADER.unpack_from(message), message[HEADER.size :]
            if index == FAILED:
                words = " ".join(body.decode(errors="replace").replace("<non-verbose/>", "").split())
                raise GrammarError(words[:500].rstrip(".").replace("NoExtensionBias", "no token can continue it"))
            if index == START:
                self.first_mask = body
            self.owed -= 1
            yield index, body

    def has_news(self, seconds: float) -> bool:
        return bool(readable([self.fileno()], seconds))

    def close(self) -> None:
        # A forked child may hold a copy of the channel.
        if os.getpid() == self._owner:
            with suppress(OSError):
                self._channel.shutdown(socket.SHUT_RDWR)
        self._channel.close()

    __del__ = close


class Grammars:
    """Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        self.size = max(vocab_size, len(tokenizer.wrapped))
        """The bits of a mask."""
        self._known: dict[int, None] = {}
        self._start_afresh()
        afresh = weakref.WeakMethod(self._start_afresh)
        os.register_at_fork(after_in_child=lambda: (method := afresh()) and method())

    def _start_afresh(self) -> None:
        self._program: _Program | None = None
        self._idle: list[Worker] = []
        self._verdicts: dict[Source, Future[None]] = {}
        self._places = threading.Semaphore(MOST_COMPILING)
        self._starting, self._keeping = threading.Lock(), threading.Lock()
        self.threads = ThreadPoolExecutor(4096, "engine-grammars")
        """For `check`, apart from all others, so that slow grammars hold up nothing else."""

    def warm_up(self) -> None:
        """Reading the vocabulary takes a second or two, so whoever streams begins it at the start."""
        with suppress(RequestError, InstallationError):  # Whoever sends a grammar is told.
            self._running()

    def knows(self, source: Source) -> bool:
        """Only a shortcut: a grammar that slipped past `check` would fail its request in the engine."""
        return hash(source) in self._known

    def check(self, source: Source) -> None:
        """Wait until it has been compiled, or refuse it."""
        mine: Future[None] = Future()
        if (verdict := self._verdicts.setdefault(source, mine)) is mine:
            try:
                self._compile(source)
                mine.set_result(None)
            except BaseException as error:
                mine.set_exception(error)
            finally:
                del self._verdicts[source]
        try:
            verdict.result()
        except GrammarError as error:
            raise RequestError(f"The schema or grammar cannot be used: {error}. Mend or simplify it.") from None

    def take(self, source: Source) -> Worker:
        """A worker that is at the grammar's start, or else owes its first mask."""
        with self._keeping:
            for worker in [each for each in reversed(self._idle) if each.source == source]:
                self._idle.remove(worker)
                if not worker.has_news(0):  # The only news of an idle one is its end.
                    return worker
        try:
            return Worker(source, self._running().fork(source), mask_bytes(self.size))
        except OSError as error:
            raise GrammarError(f"no process could be started for it ({error})") from None

    def give_back(self, worker: Worker) -> None:
        if worker.owed or worker.memory > _IDLE_BYTES // 4:
            worker.close()
            return
        worker.ask([START, 0])
        with self._keeping:
            self._idle.append(worker)
            while len(self._idle) > _IDLE_WORKERS or sum(each.memory for each in self._idle) > _IDLE_BYTES:
                self._idle.pop(0).close()

    def close(self) -> None:
        if self._program:
            self._program.close()
        self._program, self._idle = None, []

    def _compile(self, source: Source) -> None:
        self._running().wait_until_ready()
        with self._places:
            worker, began = self.take(source), time.monotonic()
            try:
                while worker.owed:
                    if worker.has_news(0.1):
                        list(worker.answers())
                    elif len(self._verdicts) > MOST_COMPILING and time.monotonic() > began + _CROWDED_SECONDS:
                        raise GrammarError(f"it took over {_CROWDED_SECONDS} s to compile, while others waited")
            finally:
                self.give_back(worker)
        with self._keeping:
            self._known[hash(source)] = None
            if len(self._known) > _KNOWN:
                del self._known[next(iter(self._known))]

    def _running(self) -> "_Program":
        with self._starting:
            if self._program is None or self._program.has_ended:
                package = importlib.util.find_spec("llguidance")
                if package is None or package.origin is None:
                    raise InstallationError("Structured output needs llguidance. Run `pip install llguidance`.")
                backend = copy.copy(self._tokenizer.backend)
                if backend is None or not self._end_tokens:
                    raise RequestError("Structured output needs a model with a tokenizer.json and an end token.")
                backend.no_padding()
                backend.no_truncation()
                folder = str(Path(package.origin).parents[1])
                self._program = _Program([folder, backend.to_str(), self.size, sorted(self._end_tokens)])
            return self._program


class _Program:
    def __init__(self, settings: list[object]) -> None:
        # Each worker takes a descriptor, and none is to be taken from the server's connections.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + 1024, hard), hard))
        self._control, theirs = socket.socketpair()
        command = [sys.executable, "-I", "-S", grammar_program.__file__, str(theirs.fileno())]
        with theirs, _in_memory(settings) as file:
            self._process = subprocess.Popen(command, stdin=file, stderr=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self.close = weakref.finalize(self, _stop, self._process, self._control, os.getpid())

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def wait_until_ready(self) -> None:
        if not self._control.recv(1, socket.MSG_PEEK):
            raise InstallationError("llguidance did not start. Run `pip install --force-reinstall llguidance`.")

    def fork(self, source: Source) -> socket.socket:
        with _in_memory(source) as file:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno(), file.fileno()])
        return ours


def readable(descriptors: Iterable[int], seconds: float) -> list[int]:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(1000 * seconds)]


def _stop(process: subprocess.Popen[bytes], control: socket.socket, owner: int) -> None:
    with control:
        if os.getpid() == owner:
            control.shutdown(socket.SHUT_RDWR)
            process.wait()
        else:
            process.poll()


@contextmanager
def _in_memory(value: object) -> Iterator[BinaryIO]:
    """As JSON in a file, since writing it to a socket would wait for the reader."""
    with os.fdopen(os.memfd_create("grammar"), "w+b") as file:
        file.write(json.dumps(value).encode())
        file.seek(0)
        yield file
