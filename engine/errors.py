"""Failures that reach the user as a message. Each one says what went wrong and what to do next."""

import errno
import json
import os
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

# In the environment, where the ranks find it too.
_IN_COMMAND = "_ENGINE_IN_COMMAND"


class EngineError(Exception):
    """The engine cannot do what was asked."""


class InstallationError(EngineError):
    """The installed wheel does not fit this machine, or is damaged."""


class ConfigError(EngineError, ValueError):
    """An engine option is wrong."""


class ModelError(EngineError, ValueError):
    """The model cannot be found, read or run."""


class RequestError(EngineError, ValueError):
    """One request is refused; the engine goes on."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter

    def about(self, subject: str) -> "RequestError":
        """The same error, saying which of several requests it is for."""
        return type(self)(f"{subject}: {self}", self.parameter)


class ContextLengthError(RequestError):
    """The request is too long for the model or its cache."""


class GenerationError(EngineError, RuntimeError):
    """Some prompts of a call failed while they ran. `results` has a RequestOutput for every prompt."""

    def __init__(self, message: str, results: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


class RankError(EngineError, RuntimeError):
    """A tensor-parallel rank failed, and the others were stopped."""


class CrashError(RankError):
    """A rank met an exception that the engine did not expect."""


@contextmanager
def in_command() -> Iterator[None]:
    """Inside this block, messages are for a user of the `engine` command."""
    os.environ[_IN_COMMAND] = "1"
    try:
        yield
    finally:
        os.environ.pop(_IN_COMMAND, None)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def option(name: str, value: object = None) -> str:
    """An engine option as its user writes it: a keyword in Python, or a flag."""
    if _IN_COMMAND not in os.environ:
        return name if value is None else f"{name}={value!r}".replace("'", '"')
    words = [] if value is None else [value if isinstance(value, str) else json.dumps(value)]
    return shlex.join([flag(name), *words])


def in_python(advice: str) -> str:
    """Advice that the user of a command could not follow."""
    return "" if _IN_COMMAND in os.environ else advice


@contextmanager
def loading(model: str) -> Iterator[None]:
    """Name the model in its refusals, as the user did: the code that reads it knows only a folder, often a cache's."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"Cannot load {model}: {error}") from None
    except OSError as error:
        if full := full_temporary_folder(error):
            raise full from None
        raise


def is_full_disk(error: BaseException) -> bool:
    """Libraries that are written in C++ or Rust keep only the system's words."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def full_temporary_folder(error: BaseException) -> EngineError | None:
    """Beside downloads, the engine and its libraries write only temporary files as a model loads."""
    if not is_full_disk(error) and "No usable temporary directory" not in str(error):
        return None
    folder = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
    return EngineError(f"There is no room for temporary files in {folder}. Free some space, or set TMPDIR elsewhere.")


@contextmanager
def writing(place: object, otherwise: str) -> Iterator[None]:
    """Explain a full disk. `otherwise` is the cure beside freeing space."""
    try:
        yield
    except OSError as error:
        if not (is_full_disk(error) or error.errno == errno.EFBIG):
            raise
        raise EngineError(f"Cannot write to {place}: {error.strerror}. Free some space, or {otherwise}.") from None
