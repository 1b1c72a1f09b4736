"""Finding a model's files, in a folder or on the hub."""

import json
import logging
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError
from tqdm.auto import tqdm

from engine.checkpoints import diagnosis
from engine.common.checks import Checks
from engine.errors import ModelError, is_full_disk, option

MEND = "Mend it, or download the model again."
MERGE = "Merge it into its base model with peft's merge_and_unload, and save that to a new folder."

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# The parts of a model that only images and sound go through.
OTHER_SENSES = r"vision_\w+|visual|embed_vision|multi_modal_projector|audio_tower|embed_audio"
# A model would load without these, and answer otherwise.
_OPTIONAL_SETTINGS = [ADAPTER_CONFIG, "generation_config.json"]
_OPTIONAL_TOKENIZER = [
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "special_tokens_map.json",
    "tokenizer_config.json",
]
_QUANTISATION = ["hf_quant_config.json", "quant_config.json", "quantize_config.json"]
_TOKENIZER = [*_OPTIONAL_TOKENIZER, "merges.txt", "tekken.json", "tokenizer*", "vocab.json"]
# In transformers' order of preference.
VOCABULARIES = (["tokenizer.json"], ["tekken.json"], ["tokenizer.model"], ["vocab.json", "merges.txt"])
_WEIGHT_FORMATS = ("model.safetensors", "pytorch_model.bin")
_MAX_JSON_BYTES = 64 * 2**20

logger = logging.getLogger(__name__)


class _UnreachableError(ModelError):
    """The hub did not answer, and the cache lacks some of the files."""


class _NoBar(tqdm):  # type: ignore[type-arg]
    """The hub's client draws its bars also into a log."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*arguments, **options)


class ModelFiles:
    """A model's folder. From the hub, its settings come first, so that an unsupported model costs no download."""

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        *,
        tokenizer: bool = True,
        cache: str | None = None,
        token: str | bool | None = None,
        settings: str = "config.json",
    ) -> None:
        """`settings` is the file by which the user would know the right folder."""
        self.repository: str | None = None
        self._revision, self._cache, self._token = revision, cache, token
        # pathlib's versions of these raise on an unknown `~user`, an over-long name or a closed folder.
        self.folder = Path(os.path.expanduser(model))  # noqa: PTH111
        if os.path.isdir(self.folder):  # noqa: PTH112
            if revision is not None:
                raise ModelError(f"revision applies to hub models, and {model} is a folder. Leave it out.")
        elif os.path.exists(self.folder) or model.startswith(("/", ".", "~")):  # noqa: PTH110
            raise ModelError(f"{model} is not a folder. Give the folder that holds {settings}, or a hub id.")
        else:
            self.repository = model
            self._fetch_settings(tokenizer=tokenizer)
        self.is_adapter = os.path.lexists(self.folder / ADAPTER_CONFIG)

    @property
    def has_tokenizer(self) -> bool:
        return vocabulary_files(self.folder) is not None

    def has_weights(self) -> bool:
        """Whether it holds a whole model's. It downloads any that it does."""
        self.fetch_weights()
        return _format(self.folder) is not None

    def fetch_adapter(self) -> None:
        for name in ADAPTER_WEIGHTS if self.repository else ():
            if not any(os.path.lexists(self.folder / held) for held in ADAPTER_WEIGHTS):
                self._download([name])

    def fetch_tokenizer(self) -> None:
        if self.repository and not self.has_tokenizer:
            self._download(_TOKENIZER)

    def fetch_weights(self) -> None:
        """Download one format of the weights: repositories often hold several."""
        if self.repository is None or (_format(self.folder) and all(map(Path.exists, weight_files(self.folder)))):
            return
        logger.info("Downloading the weights of %s.", self.repository)
        for name in _WEIGHT_FORMATS:
            self._download([name, f"{name}.index.json"])
            if _format(self.folder):
                self._download([path.name for path in weight_files(self.folder)])
                return

    def _fetch_settings(self, *, tokenizer: bool) -> None:
        assert self.repository is not None
        optional = _OPTIONAL_SETTINGS + _OPTIONAL_TOKENIZER if tokenizer else _OPTIONAL_SETTINGS
        try:
            self._download(["config.json", *_OPTIONAL_SETTINGS, *_QUANTISATION, *(_TOKENIZER if tokenizer else [])])
        except _UnreachableError:
            # The hub's client wants every file that matches, and a model needs only some.
            cached = partial(
                huggingface_hub.try_to_load_from_cache, self.repository, cache_dir=self._cache, revision=self._revision
            )
            config = next(
                (path for path in map(cached, ("config.json", ADAPTER_CONFIG)) if isinstance(path, str)), None
            )
            if config is None:
                raise
            self.folder = Path(config).parent
            if lacking := [name for name in optional if self._cache_lacks(name)]:
                raise ModelError(
                    f"The hub cannot be reached, and the cache lacks the {' and '.join(lacking)} of {self.repository}, "
                    "without which it would answer otherwise. Load it once with the hub in reach."
                ) from None
        # A snapshot's folder is named for its commit, which the weights must come from too.
        self._revision = self.folder.name

    def _cache_lacks(self, name: str) -> bool:
        """Whether the cache knows that the repository has this file, and holds no copy."""
        try:
            self._download([name], offline=True)
        except _UnreachableError:
            return True
        return False

    def _download(self, patterns: list[str], *, offline: bool = False) -> None:
        assert self.repository is not None
        bar = None if sys.stderr.isatty() else _NoBar
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Not enough free disk space")  # The error below says so.
                folder = huggingface_hub.snapshot_download(
                    self.repository,
                    revision=self._revision,
                    cache_dir=self._cache,
                    token=self._token,
                    allow_patterns=patterns,
                    tqdm_class=bar,
                    local_files_only=offline,
                )
        except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
            if is_full_disk(error):
                raise ModelError(
                    f"The disk of {self._cache or huggingface_hub.constants.HF_HUB_CACHE} is full, so "
                    f"{self.repository} cannot be downloaded. Free some space there, or give another "
                    f"{option('download_dir')}."
                ) from None
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
            raise (_UnreachableError if isinstance(error, LocalEntryNotFoundError) else ModelError)(
                f"{self.repository} is not a folder, and could not be fetched from the hub: {reason}. "
                "Check the name, the revision and the network; a gated model needs HF_TOKEN."
            ) from None
        self.folder = Path(folder)


def vocabulary_files(folder: Path) -> list[str] | None:
    return next((names for names in VOCABULARIES if all(os.path.lexists(folder / name) for name in names)), None)


def weight_files(folder: Path) -> list[Path]:
    name = _format(folder)
    if name is None:
        raise diagnosis.missing_weights(folder)
    if os.path.lexists(folder / name):
        return [folder / name]
    index = folder / f"{name}.index.json"
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) and Path(s).name == s for s in shards.values()):
        raise ModelError(f"{index.name} must have a weight_map from tensor names to files in the same folder. {MEND}")
    return [folder / shard for shard in sorted(set(shards.values()))]


def read_json(path: Path) -> dict[str, Any]:
    diagnosis.check_file(path)
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_JSON_BYTES // 2**20} MiB")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"{path.name} cannot be read: {error.strerror}. {MEND}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path.name} is not usable JSON: {error}. {MEND}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path.name} must hold a JSON object. {MEND}")
    return content


def checks_of(file: str) -> Checks:
    return Checks(lambda message, _: ModelError(f"In {file}, {message} {MEND}"))


def check_flags(settings: dict[str, Any], check: Checks) -> None:
    """Where transformers checks no type, it takes the text "false" for true."""
    for name, value in settings.items():
        if isinstance(value, str) and value.lower() == "false":
            check.flag(name, value)


def _format(folder: Path) -> str | None:
    present = (n for n in _WEIGHT_FORMATS for end in ("", ".index.json") if os.path.lexists(folder / f"{n}{end}"))
    return next(present, None)
