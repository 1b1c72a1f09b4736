"""The list of models in tests/distributed/models.toml, and the choice among them.

It has a reader of its own, since `dist_tests --current-env` runs where there is no msgspec.
"""

import os
import re
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from build_tools.support.errors import UsageError
from build_tools.support.files import parse_toml, read_text

MODEL_LIST = Path("tests/distributed/models.toml")
VARIANTS = ("lora", "w4a16")

_KEYS = ("size", "stand_in", "stand_in_only", "variants")
_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


@dataclass(frozen=True)
class Model:
    """A hub id or a folder. `stand_in` is a transformers config, and only listed models have one.

    The id of a listed model's variant is `HUB_ID+VARIANT`.
    """

    id: str
    large: bool = False
    stand_in: dict[str, Any] | None = None
    variant: str | None = None
    stand_in_only: bool = False

    @property
    def source(self) -> str:
        return self.id.removesuffix(f"+{self.variant}") if self.variant else self.id


def listed_models(path: Path) -> list[Model]:
    """Every listed model, in the file's order."""
    try:
        tables = parse_toml(read_text(path))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the model list {path}: {error}. Correct or restore it.") from None
    if not tables:  # The pipeline would pass with no distributed step at all.
        raise UsageError(f"{path} lists no model. Restore it, or add a table as docs/testing.md shows.")
    return [model for model_id, table in tables.items() for model in _parse(model_id, table, path)]


def _parse(model_id: str, table: object, path: Path) -> list[Model]:
    for key in table if isinstance(table, dict) else ():
        if key not in _KEYS and (meant := get_close_matches(key, _KEYS, 1)):
            raise UsageError(f"{path}: {model_id} has the unknown key {key!r}. Did you mean {meant[0]!r}?")
    match table:
        case {"size": "small" | "large" as size, "stand_in": {"model_type": str()} as stand_in, **unknown}:
            variants, only = unknown.pop("variants", []), unknown.pop("stand_in_only", False)
            if unknown:
                raise UsageError(f"{path}: {model_id} has unknown keys {list(unknown)}. Use {', '.join(_KEYS)}.")
            if not isinstance(only, bool):
                raise UsageError(f"{path}: the stand_in_only of {model_id} must be true or false.")
            if not _HUB_ID.fullmatch(model_id):
                raise UsageError(f'{path}: {model_id!r} is not a hub id. Write it as ["owner/name"].')
            if not isinstance(variants, list) or any(variant not in VARIANTS for variant in variants):
                raise UsageError(f"{path}: the variants of {model_id} must be a list of any of {list(VARIANTS)}.")
            plain = Model(model_id, size == "large", dict(stand_in), stand_in_only=only)
            return [plain, *(replace(plain, id=f"{model_id}+{each}", variant=each) for each in dict.fromkeys(variants))]
    raise UsageError(
        f'{path}: {model_id} needs size = "small" or "large", and a stand_in with a model_type. '
        'Its heading must be in quotes, as in ["owner/name"].'
    )


def select_models(selection: str | None, listed: list[Model]) -> list[Model]:
    """The models that a value of TEST_DIST_MODEL names; the small listed ones if it is unset or blank."""
    if not selection or not selection.strip():
        models = [model for model in listed if not model.large]
    else:
        models = [_find(name, listed) for word in selection.split(",") if (name := word.strip())]
    if not models:
        raise UsageError("no model is selected. Set TEST_DIST_MODEL to hub ids or folders, separated by commas.")
    return list({model.id: model for model in models}.values())


def _find(name: str, listed: list[Model]) -> Model:
    # os.path answers False where pathlib raises: for an unknown ~user, or a name too long for a path.
    folder = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(folder):  # noqa: PTH112
        if not Path(folder, "config.json").is_file():
            raise UsageError(f"TEST_DIST_MODEL: {name} has no config.json. Name the folder of a checkpoint.")
        return Model(str(Path(folder).resolve()))
    if model := next((model for model in listed if model.id.lower() == name.lower()), None):
        return model
    if not _HUB_ID.fullmatch(name):
        raise UsageError(f"TEST_DIST_MODEL: {name!r} is neither a folder nor a hub id such as owner/name.")
    return Model(name)
