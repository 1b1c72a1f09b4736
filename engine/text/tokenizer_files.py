"""Loading a model's tokenizer, or naming the file that is in the way."""

import json
import os
from pathlib import Path
from typing import Any

from engine.checkpoints.diagnosis import check_file
from engine.checkpoints.files import MEND, VOCABULARIES, check_flags, checks_of, read_json, vocabulary_files
from engine.common.decoding import as_text
from engine.common.imports import importing
from engine.errors import ModelError, in_python

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json")
_WITHOUT = " To work with token ids alone, give LLM skip_tokenizer_init=True."


def load_tokenizer(folder: Path, config: Any) -> Any:
    """transformers picks the class by the model's `config` and the hub id in it. Given None, it reads config.json."""
    # This import takes seconds, which an engine without a tokenizer is spared.
    with importing():
        from transformers import AutoTokenizer

    vocabulary = vocabulary_files(folder)
    # Given no files, transformers makes up a tokenizer with an empty vocabulary.
    if vocabulary is None:
        forms = ", ".join(map(" with ".join, VOCABULARIES))
        raise ModelError(f"It has no tokenizer (none of {forms}). Download the whole model.{in_python(_WITHOUT)}")
    settings = [folder / name for name in _SETTINGS if os.path.lexists(folder / name)]
    templates = [*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")]
    paths = [*(folder / name for name in vocabulary), *templates, *settings]
    for path in paths:
        check_file(path)
    if (path := folder / "tokenizer_config.json") in settings:
        _check_settings(read_json(path))
    try:
        # Without the last option, whether mistral-common is installed would decide which tokenizer this is.
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False, mistral_format=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        reason = " ".join(str(error).split()).rstrip(".")
        cause = next(filter(None, map(_fault, paths)), f"Its tokenizer does not load: {reason}. {MEND}")
        raise ModelError(f"{cause}{in_python(_WITHOUT)}") from None
    template = tokenizer.chat_template
    if isinstance(template, dict):
        tokenizer.chat_template = {name: as_text(text) for name, text in template.items()}
    elif isinstance(template, str):
        tokenizer.chat_template = as_text(template)
    return tokenizer


def _check_settings(settings: dict[str, Any]) -> None:
    import transformers

    check_flags(settings, checks_of("tokenizer_config.json"))
    named = settings.get("auto_map")
    named = named.get("AutoTokenizer") if isinstance(named, dict) else named
    for name in filter(None, named if isinstance(named, list) else [named]):
        # transformers would put a tokenizer of its own in that one's place.
        if not hasattr(transformers, str(name).rpartition(".")[2].removesuffix("Fast")):
            raise ModelError(
                f"tokenizer_config.json's auto_map names {name}, and a checkpoint's own code is never run. "
                f"If its files alone give the same tokens, remove that setting.{in_python(_WITHOUT)}"
            )


def _fault(path: Path) -> str | None:
    """transformers' own errors name no file."""
    if path.suffix == ".model":
        import sentencepiece

        try:
            sentencepiece.SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError):
            return f"{path.name} is damaged, or is no sentencepiece model. Download the model's tokenizer.json."
        return None
    try:
        text = path.read_text(encoding="utf-8")
        if text != as_text(text) and path.suffix != ".jinja":
            return f"{path.name} starts with a byte order mark (BOM). Save it as UTF-8 without one."
        if path.suffix == ".json":
            json.loads(text)
    except UnicodeError:
        return f"{path.name} is not in UTF-8. Save it as UTF-8, without a byte order mark (BOM)."
    except (ValueError, RecursionError) as error:
        return f"{path.name} is not usable JSON: {error}. {MEND}"
    return None
