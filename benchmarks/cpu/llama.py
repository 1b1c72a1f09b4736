"""llama.cpp through its C interface, with all sequences in one batch as its own batched benchmark has them."""

import ctypes
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from engine.bench.workloads import Job

_BATCH_TOKENS = 2048


class Settings(NamedTuple):
    flash_attention: bool
    unified_cache: bool
    micro_batch: int


SETTINGS = [Settings(flash, False, 512) for flash in (True, False)]


class _Entry(NamedTuple):
    sequence: int
    position: int
    token: int
    wants_logits: bool


class LlamaCpp:
    """A context that is sized for `jobs`, and serves any others of the same lengths."""

    def __init__(self, model: Any, jobs: Sequence[Job], threads: int, settings: Settings) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_seq_max = len(jobs)
        options.n_ctx = len(jobs) * max(len(job.prompt) + job.output_length for job in jobs)
        options.n_batch, options.n_ubatch = _BATCH_TOKENS, settings.micro_batch
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(settings.flash_attention)
        options.kv_unified = settings.unified_cache
        options.no_perf = True
        self._context = llama_cpp.llama_init_from_model(model, options)
        if not self._context:
            raise RuntimeError(f"llama.cpp could not make a context with {settings}.")
        self._batch = llama_cpp.llama_batch_init(_BATCH_TOKENS, 0, 1)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def __call__(self, jobs: Sequence[Job]) -> list[list[int]]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        outputs: list[list[int]] = [[] for _ in jobs]
        entries = [
            _Entry(sequence, position, token, position == len(job.prompt) - 1)
            for sequence, job in enumerate(jobs)
            for position, token in enumerate(job.prompt)
        ]
        while entries:
            for start in range(0, len(entries), _BATCH_TOKENS):
                batch = entries[start : start + _BATCH_TOKENS]
                drawing = [entry.sequence for entry in batch if entry.wants_logits]
                for sequence, token in zip(drawing, self._decode(batch).argmax(axis=1).tolist(), strict=True):
                    outputs[sequence].append(token)
            entries = [
                _Entry(sequence, len(job.prompt) + len(output) - 1, output[-1], True)
                for sequence, (job, output) in enumerate(zip(jobs, outputs, strict=True))
                if len(output) < job.output_length
            ]
        return outputs

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """A row for each token, valid until the next call."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        return self._decode([_Entry(0, position, token, True) for position, token in enumerate(tokens)])

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)

    def _decode(self, entries: Sequence[_Entry]) -> NDArray[np.float32]:
        batch = self._batch
        batch.n_tokens = len(entries)
        for row, entry in enumerate(entries):
            batch.seq_id[row][0], batch.pos[row], batch.token[row], batch.logits[row] = entry
            batch.n_seq_id[row] = 1
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}.")
        shape = sum(entry.wants_logits for entry in entries), self._vocabulary
        if not shape[0]:
            return np.empty(shape, np.float32)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)


def requantise(source: Path, kind: str) -> Path:
    """Writes the model in a file type such as Q4_0, with llama.cpp's own choice of type for each tensor."""
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    target, options = source.with_stem(kind), llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not write {source} as {kind}.")
    return target


def load(path: Path) -> Any:
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    if not model:
        raise RuntimeError(f"llama.cpp could not load {path}.")
    return model


def describe() -> str:
    """The release, and the instruction sets that it was compiled for."""
    return f"llama-cpp-python {llama_cpp.__version__}: {llama_cpp.llama_print_system_info().decode().strip(' |')}"
