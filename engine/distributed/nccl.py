"""A ctypes binding of the few calls that every NCCL since 2.18 shares with RCCL."""

import ctypes
import os
from pathlib import Path

import torch
from torch import Tensor

from engine.errors import EngineError, InstallationError


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


_pointer, _int, _size = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
_ARGUMENTS: dict[str, list[type]] = {
    "ncclGetVersion": [ctypes.POINTER(_int)],
    "ncclGetErrorString": [_int],
    "ncclGetUniqueId": [ctypes.POINTER(_UniqueId)],
    "ncclCommInitRank": [ctypes.POINTER(_pointer), _int, _UniqueId, _int],
    "ncclAllReduce": [_pointer, _pointer, _size, _int, _int, _pointer, _pointer],
    "ncclAllGather": [_pointer, _pointer, _size, _int, _pointer, _pointer],
    "ncclBroadcast": [_pointer, _pointer, _size, _int, _int, _pointer, _pointer],
}
_DATA_TYPES = {torch.int32: 2, torch.int64: 4, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_SUM = 0
MINIMUM_VERSION = (2, 18, 0)


class Library:
    """One loaded NCCL. Loading it and asking its version need no GPU."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # It shares its SONAME and its symbols with torch's NCCL. So it stays out of the global scope, and its
            # calls to its own exported functions must not bind to torch's.
            self._library = ctypes.CDLL(str(path), os.RTLD_LOCAL | os.RTLD_DEEPBIND)
            for name, arguments in _ARGUMENTS.items():
                getattr(self._library, name).argtypes = arguments
        except (OSError, AttributeError) as error:
            raise InstallationError(f"{path} does not load as NCCL: {error}.") from None
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        code = _int()
        self.call("ncclGetVersion", ctypes.byref(code))
        # Releases before 2.9 count in thousands.
        major, rest = divmod(code.value, 10_000 if code.value >= 10_000 else 1_000)
        self.version = (major, *divmod(rest, 100))
        self.release = ".".join(map(str, self.version))
        if self.version < MINIMUM_VERSION:
            raise InstallationError(f"{path} is NCCL {self.release}, and the engine needs 2.18 or later.")

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            reason = self._library.ncclGetErrorString(status).decode()
            raise EngineError(f"{name} failed in {self.path}: {reason}. Run again with NCCL_DEBUG=INFO for the cause.")

    def unique_id(self) -> bytes:
        unique_id = _UniqueId()
        self.call("ncclGetUniqueId", ctypes.byref(unique_id))
        return bytes(unique_id)


class Communicator:
    """Collectives on torch's current stream, so CUDA graphs capture them. It lives as long as its process."""

    def __init__(self, library: Library, unique_id: bytes, rank: int, size: int) -> None:
        self._library = library
        self._handle = _pointer()
        library.call("ncclCommInitRank", ctypes.byref(self._handle), size, _UniqueId.from_buffer_copy(unique_id), rank)

    def all_reduce(self, tensor: Tensor) -> None:
        self._run("ncclAllReduce", tensor, tensor, _SUM)

    def all_gather(self, tensor: Tensor, gathered: Tensor) -> None:
        self._run("ncclAllGather", tensor, gathered)

    def broadcast(self, tensor: Tensor) -> None:
        self._run("ncclBroadcast", tensor, tensor, 0)

    def _run(self, name: str, source: Tensor, target: Tensor, *options: int) -> None:
        if not source.is_contiguous():
            raise ValueError(f"{name} needs a dense tensor")
        buffers = (source.data_ptr(), target.data_ptr(), source.numel(), _DATA_TYPES[source.dtype])
        self._library.call(name, *buffers, *options, self._handle, torch.cuda.current_stream().cuda_stream)
