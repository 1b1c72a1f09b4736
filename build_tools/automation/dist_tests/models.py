"""The list of models in tests/distributed/models.toml, and the choice among them."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from build_tools.arguments.checkout import ROOT
from build_tools.support.errors import UsageError
from build_tools.support.typed import read_toml

MODEL_LIST = ROOT / "tests/distributed/models.toml"

_HUB_ID = r"(?a)^(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}\Z"
_HubId = Annotated[str, Meta(pattern=_HUB_ID, description="a hub id")]


class _Listed(Struct, forbid_unknown_fields=True):
    size: Literal["small", "large"]
    stand_in: dict[str, Any]
    stand_in_only: bool = False
    variants: list[Literal["lora", "w4a16"]] = []

    def __post_init__(self) -> None:
        if not isinstance(self.stand_in.get("model_type"), str):
            raise ValueError("its stand_in needs a model_type")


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


def listed_models(path: Path = MODEL_LIST) -> list[Model]:
    """Every listed model, in the file's order."""
    cure = 'Correct or restore it. Each model has a table whose heading is in quotes, as in ["owner/name"].'
    if not (tables := read_toml(path, dict[_HubId, _Listed], cure)):  # The pipeline would pass with no such step.
        raise UsageError(f"{path} lists no model. Restore it, or add a table as docs/testing.md shows.")
    models = []
    for name, table in tables.items():
        plain = Model(name, table.size == "large", table.stand_in, stand_in_only=table.stand_in_only)
        models += [
            plain,
            *(replace(plain, id=f"{name}+{each}", variant=each) for each in dict.fromkeys(table.variants)),
        ]
    return models


def chosen_models() -> list[Model]:
    """Those that TEST_DIST_MODEL names; the small listed ones if it is unset or blank."""
    listed = listed_models()
    if not (selection := os.environ.get("TEST_DIST_MODEL", "").strip()):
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
    if not re.match(_HUB_ID, name):
        raise UsageError(f"TEST_DIST_MODEL: {name!r} is neither a folder nor a hub id such as owner/name.")
    return Model(name)
