"""Why a folder or a file is not the model that it was taken for."""

from pathlib import Path

from engine.errors import ModelError, option

_LFS_STUB = b"version https://git-lfs.github.com/spec/"
_OTHER_FORMATS = {
    "*.gguf": "GGUF",
    "*.onnx": "ONNX",
    "consolidated*": "Meta's or Mistral's own format",
    "flax_model*.msgpack": "Flax's format",
    "tf_model*.h5": "TensorFlow's format",
    "*.distcp": "a training job's distributed format",
}


def check_file(path: Path) -> None:
    """Refuse what a clone, a copy or a download can leave in a file's place."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_STUB))
    except OSError as error:
        if isinstance(error, FileNotFoundError) and path.is_symlink():
            target = path.readlink()
            raise ModelError(f"{path.name} links to {target}, which is missing. Copy models with `cp -rL`.") from None
        raise ModelError(f"{path.name} cannot be read: {error.strerror}. Check it, or download it again.") from None
    if start == _LFS_STUB:
        raise ModelError(f"{path.name} is only a git-lfs stub. Install git-lfs, and run `git lfs pull` in its folder.")


def missing_config(folder: Path) -> ModelError:
    # A training run keeps its models one level down, and the hub's cache two.
    inside = sorted([*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")])
    if (folder / "model_index.json").exists():
        return ModelError("It is a diffusers pipeline, and only causal language models are supported.")
    if inside:
        example = inside[-1].parent.relative_to(folder)
        return ModelError(f"It has no config.json, but its subfolder {example} has. Give the model's own folder.")
    return _other_format(folder) or ModelError(
        "config.json cannot be read, as there is none. Give a model in transformers' format, not GGUF or another."
    )


def missing_weights(folder: Path) -> ModelError:
    if shards := sorted([*folder.glob("model-*-of-*.safetensors"), *folder.glob("pytorch_model-*-of-*.bin")]):
        return ModelError(f"It has the shard {shards[0].name}, but not the shards' index.json. Download that too.")
    others = sorted(path.name for path in folder.glob("*.safetensors"))
    cure = f"If {others[0]} holds the weights, rename it" if others else "Download the weights"
    return _other_format(folder) or ModelError(
        "It has neither model.safetensors nor pytorch_model.bin, whole or in shards. "
        f"{cure}, or to run on random ones, use {option('load_format', 'dummy')}."
    )


def _other_format(folder: Path) -> ModelError | None:
    if path := next(folder.glob("adapter_model.*"), None):
        return ModelError(
            f"{path.name} is in peft's format for adapters, and adapter_config.json is missing. Copy it too."
        )
    for pattern, name in _OTHER_FORMATS.items():
        if path := next(folder.glob(pattern), None):
            return ModelError(
                f"{path.name} is in {name}, which is not supported. Get the model in transformers' format."
            )
    return None
