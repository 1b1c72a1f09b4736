"""The tokens that DeepSeek-V4.1's Engram counts as one: those whose texts differ only in case, accents or spacing."""

import os
import re
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers

from engine.checkpoints.diagnosis import check_file
from engine.errors import ModelError
from engine.layers.weights import Weights

TOKENIZER = "tokenizer.json"
_CURE = f"Put the model's own {TOKENIZER} in its folder."


def token_classes(config: Any, weights: Weights) -> list[int]:
    """Each token's class. Classes are numbered in the order of their first tokens."""
    path, expected = Path(config.name_or_path, TOKENIZER), config.engram_compressed_vocab_size
    if not os.path.lexists(path):
        if weights.checkpoint.describe("embed.weight") is None:  # Dummy weights suit any classes.
            return [token % expected for token in range(config.vocab_size)]
        raise ModelError(f"Its Engram layers hash the texts of tokens, even with skip_tokenizer_init. {_CURE}")
    check_file(path)
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise ModelError(f"{TOKENIZER} does not load: {error}. {_CURE}") from None
    steps = normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()
    fold, strip = normalizers.Sequence(list(steps)).normalize_str, normalizers.Strip().normalize_str
    numbers: dict[str, int] = {}
    classes = []
    for token in range(tokenizer.get_vocab_size()):
        text = tokenizer.decode([token], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in text:  # Part of a character, which has no text to compare.
            name = str(tokenizer.id_to_token(token))
        else:
            folded = re.sub(r"[ \t\r\n]+", " ", fold(text))
            name = folded if folded == " " else strip(folded) or text
        classes.append(numbers.setdefault(name, len(numbers)))
    if len(numbers) != expected or config.engram_pad_token_id >= len(classes):
        raise ModelError(
            f"{TOKENIZER} has {len(classes)} tokens in {len(numbers)} classes, which does not fit config.json's "
            f"engram_compressed_vocab_size of {expected} or its engram_pad_token_id. {_CURE}"
        )
    return classes + [classes[config.engram_pad_token_id]] * (config.vocab_size - len(classes))
