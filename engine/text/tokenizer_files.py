"""Loading a model's tokenizer, or naming the file that is in the way."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from engine.errors import ModelError
from engine.models.diagnosis import check_file
from engine.models.files import MEND, VOCABULARIES, check_flags, checks_of, read_json, vocabulary_files

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json")
_WITHOUT = "To work with token ids alone, give LLM skip_tokenizer_init=True."
BOM = "\ufeff"


def load_tokenizer(folder: Path, config: Any) -> Any:
    """transformers picks the class by the model's `config` and the hub id in it. Given None, it reads config.json."""
    # This import takes seconds, which an engine without a tokenizer is spared.
    from transformers import AutoTokenizer

    vocabulary = vocabulary_files(folder)
    # Given no files, transformers makes up a tokenizer with an empty vocabulary.
    if vocabulary is None:
        forms = ", ".join(map(" with ".join, VOCABULARIES))
        raise ModelError(f"It has no tokenizer (none of {forms}). Download the whole model. {_WITHOUT}")
    settings = [folder / name for name in _SETTINGS if os.path.lexists(folder / name)]
    templates = [*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")]
    paths = [*(folder / name for name in vocabulary), *templates, *settings]
    for path in paths:
        check_file(path)
    if (path := folder / "tokenizer_config.json") in settings:
        check_flags(read_json(path), checks_of(path.name))
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        reason = " ".join(str(error).split()).rstrip(".")
        cause = next(filter(None, map(_fault, paths)), f"Its tokenizer does not load: {reason}. {MEND}")
        raise ModelError(f"{cause} {_WITHOUT}") from None
    template = tokenizer.chat_template
    if isinstance(template, dict):
        tokenizer.chat_template = {name: text.removeprefix(BOM) for name, text in template.items()}
    elif isinstance(template, str):
        tokenizer.chat_template = template.removeprefix(BOM)
    return tokenizer


def _fault(path: Path) -> str | None:
    """transformers' own errors name no file."""
    if path.suffix == ".model":
        import sentencepiece

        try:
            sentencepiece.SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError):
            return f"{path.name} is damaged, or is no sentencepiece model. Download the model's tokenizer.json."
        return None
    content = path.read_bytes()
    if content.startswith(codecs.BOM_UTF8) and path.suffix != ".jinja":
        return f"{path.name} starts with a byte order mark (BOM). Save it as UTF-8 without one."
    try:
        text = content.decode()
        if path.suffix == ".json":
            json.loads(text)
    except UnicodeError:
        return f"{path.name} is not in UTF-8. Save it as UTF-8, without a byte order mark (BOM)."
    except (ValueError, RecursionError) as error:
        return f"{path.name} is not usable JSON: {error}. {MEND}"
    return None
