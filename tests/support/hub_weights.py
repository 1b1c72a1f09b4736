"""Gets a model's weights from the hub or its local cache, or says quickly why they cannot be had."""

import json
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

# Given explicitly: HF_HUB_ETAG_TIMEOUT is often huge, to let a caching proxy fetch gigabytes before it answers.
PROBE_SECONDS = 15

_FORMATS = (("model", "safetensors"), ("pytorch_model", "bin"))


class UnavailableError(Exception):
    """The hub refused the model or did not answer, and it is not in the local cache."""


def fetch(model_id):
    """The folder of a model's config and weights."""
    try:
        # A gated model lists its files to anyone, so only asking for one shows whether it can be had.
        url = huggingface_hub.hf_hub_url(model_id, "config.json")
        huggingface_hub.get_hf_file_metadata(url, timeout=PROBE_SECONDS)
        info = huggingface_hub.model_info(model_id, timeout=PROBE_SECONDS)
    except Exception as error:  # The hub's HTTP client, and so its exceptions, changes between major versions.
        config = huggingface_hub.try_to_load_from_cache(model_id, "config.json")
        if isinstance(config, str) and _has_weights(Path(config).parent):
            return Path(config).parent
        raise UnavailableError(_reason(error)) from None
    names = [file.rfilename for file in info.siblings]
    for stem, suffix in _FORMATS:
        patterns = (f"{stem}.{suffix}", f"{stem}-*.{suffix}", f"{stem}.{suffix}.index.json")
        if weights := [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]:
            for name in weights:
                huggingface_hub.hf_hub_download(model_id, name)
            return Path(huggingface_hub.hf_hub_download(model_id, "config.json")).parent
    raise UnavailableError("it has neither safetensors nor .bin weights")


def _has_weights(folder):
    for stem, suffix in _FORMATS:
        index = folder / f"{stem}.{suffix}.index.json"
        names = json.loads(index.read_text())["weight_map"].values() if index.exists() else [f"{stem}.{suffix}"]
        if all((folder / name).exists() for name in names):
            return True
    return False


def _reason(error):
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, errors.GatedRepoError):
        return "it is gated: accept its licence on the hub and set HF_TOKEN"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the hub answered HTTP {error.response.status_code}"
    return f"the hub could not be reached: {type(error).__name__}: {' '.join(str(error).split())[:100]}"
