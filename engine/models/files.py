"""Finding a model's files, in a folder or on the hub."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Any

import huggingface_hub
from tqdm.auto import tqdm

from engine.errors import ModelError

MEND = "Mend it, or download the model again."

_SETTINGS = ["config.json", "generation_config.json"]
_TOKENIZER = [
    "added_tokens.json",
    "chat_template.*",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer*",
    "vocab.json",
]
_WEIGHT_FORMATS = ("model.safetensors", "pytorch_model.bin")
_MAX_JSON_BYTES = 64 * 2**20

logger = logging.getLogger(__name__)


class _NoBar(tqdm):  # type: ignore[type-arg]
    """The hub's client draws its bars also into a log."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*arguments, **options)


class ModelFiles:
    """A model's folder. From the hub, its settings come first, so that an unsupported model costs no download."""

    def __init__(self, model: str, revision: str | None = None, *, tokenizer: bool = True) -> None:
        self._repository = None
        self._revision = revision
        # pathlib's versions of these raise on an unknown `~user`, an over-long name or a closed folder.
        self.folder = Path(os.path.expanduser(model))  # noqa: PTH111
        if os.path.isdir(self.folder):  # noqa: PTH112
            if revision is not None:
                raise ModelError(f"revision applies to hub models, and {model} is a folder. Leave it out.")
        elif os.path.exists(self.folder) or model.startswith(("/", ".", "~")):  # noqa: PTH110
            raise ModelError(f"{model} is not a folder. Give the folder that holds config.json, or a hub id.")
        else:
            self._repository = model
            self._download(_SETTINGS + _TOKENIZER if tokenizer else _SETTINGS)
            # A snapshot's folder is named for its commit, which the weights must come from too.
            self._revision = self.folder.name

    def fetch_weights(self) -> None:
        """Download one format of the weights: repositories often hold several."""
        if self._repository is None or (_format(self.folder) and all(map(Path.exists, weight_files(self.folder)))):
            return
        logger.info("Downloading the weights of %s.", self._repository)
        for name in _WEIGHT_FORMATS:
            self._download([name, f"{name}.index.json"])
            if _format(self.folder):
                self._download([path.name for path in weight_files(self.folder)])
                return

    def _download(self, patterns: list[str]) -> None:
        assert self._repository is not None
        bar = None if sys.stderr.isatty() else _NoBar
        try:
            folder = huggingface_hub.snapshot_download(
                self._repository, revision=self._revision, allow_patterns=patterns, tqdm_class=bar
            )
        except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
            raise ModelError(
                f"{self._repository} is not a folder, and could not be fetched from the hub: {reason}. "
                "Check the name, the revision and the network; a gated model needs HF_TOKEN."
            ) from None
        self.folder = Path(folder)


def weight_files(folder: Path) -> list[Path]:
    name = _format(folder)
    if name is None:
        raise ModelError(
            f"{folder} has neither {' nor '.join(_WEIGHT_FORMATS)}, whole or in shards. "
            'To run on random weights, use the load format "dummy".'
        )
    if (folder / name).exists():
        return [folder / name]
    index = folder / f"{name}.index.json"
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) and Path(s).name == s for s in shards.values()):
        raise ModelError(f"{index} must have a weight_map from tensor names to files in the same folder. {MEND}")
    return [folder / shard for shard in sorted(set(shards.values()))]


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ModelError(f"it is over the limit of {_MAX_JSON_BYTES // 2**20} MiB")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}. Is this a transformers model?") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not usable JSON: {error}. {MEND}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object. {MEND}")
    return content


def _format(folder: Path) -> str | None:
    return next((n for n in _WEIGHT_FORMATS if (folder / n).exists() or (folder / f"{n}.index.json").exists()), None)
