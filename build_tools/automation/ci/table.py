"""Reads .buildkite/steps.toml, whose opening comment describes the format."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

from build_tools.automation.dist_tests.models import Model
from build_tools.support.errors import UsageError
from build_tools.support.typed import convert, read_toml, suggestion

FORMAT_VERSION = 1
TABLE = Path(".buildkite/steps.toml")
ARTIFACTS = Path("dist/ci")

# Buildkite takes keys of 100 characters, and a block step's key adds a prefix.
_KEY = re.compile(r"[a-z][a-z0-9_-]{0,89}")
_FOLDER = re.compile(rf"(?<!\$)\{{({_KEY.pattern})\}}")
_RENAMED = {(): {"needs_engine": "needs_container"}, ("options",): {"engine": "container"}}

_Positive = Annotated[int, Meta(gt=0, description="a positive whole number")]
_Command = Annotated[str, Meta(pattern=r"\S", description="a command")]
_Path = Annotated[
    str, Meta(pattern=r"^(?!\.{0,2}/)[^\\]*$", description='a path from the repository\'s root, as in "csrc/cpu/"')
]


class Queue(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    gpu: bool = False
    concurrency: _Positive | None = None


class _Written(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    run: _Command
    minutes: _Positive
    label: str = ""
    when: Literal["change", "always", "main", "nightly", "release"] = "change"
    paths: list[_Path] = field(default_factory=lambda: ["*"])
    options: dict[Literal["buildkite", "container", "release"], str] = {}
    models: Literal["small", "large"] | None = None
    env: dict[str, str] = {}
    secrets: list[str] = []
    needs_container: bool = False
    approval: str | None = None
    retry: bool = False
    queue: str = "default"

    def __post_init__(self) -> None:
        if self.paths != ["*"] and self.when != "change":
            raise ValueError(f'paths have no effect with when = "{self.when}". Remove one of the two.')


class _File(Struct, forbid_unknown_fields=True):
    format_version: int
    queues: dict[str, Queue]
    steps: dict[str, _Written]
    run_everything: list[str] = []
    run_nothing: list[str] = []


class Step(_Written, frozen=True, kw_only=True):
    key: str
    group: str  # its heading in the table, which is also its key unless it is one of a step for each model
    agents: Queue
    reason: str = ""  # why it was chosen

    @property
    def inputs(self) -> list[str]:
        """The keys of the steps whose artifacts this one uses."""
        return [name for name in self._folders() if name != "out"]

    @property
    def output(self) -> Path | None:
        """The folder of this step's artifacts, relative to the checkout."""
        return ARTIFACTS / self.key if "out" in self._folders() else None

    def command(self, conditions: Collection[str]) -> str:
        """The shell command, with the options whose condition holds."""
        text = " ".join(
            [self.run.strip(), *(words for condition, words in self.options.items() if condition in conditions)]
        )
        return _FOLDER.sub(lambda match: str(ARTIFACTS / (self.key if match[1] == "out" else match[1])), text)

    def _folders(self) -> list[str]:
        return list(dict.fromkeys(_FOLDER.findall(" ".join([self.run, *self.options.values()]))))


class StepTable(Struct, frozen=True):
    steps: Sequence[Step]
    run_everything: Sequence[str]
    run_nothing: Sequence[str]


def read_table(path: Path, models: Sequence[Model]) -> StepTable:
    cure = f"Correct it, or bring it back with `git restore {TABLE}`."
    document = read_toml(path, dict[str, Any], cure)
    try:
        if document.get("format_version") != FORMAT_VERSION:
            raise ValueError(f"it must set format_version = {FORMAT_VERSION}. A newer table needs newer build tools.")
        file = convert(_with_new_names(document), _File, path, cure)
        return StepTable(_steps(file, models), file.run_everything, file.run_nothing)
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def _steps(file: _File, models: Sequence[Model]) -> list[Step]:
    steps: dict[str, Step] = {}
    for key, written in file.steps.items():
        if not (queue := file.queues.get(written.queue)):
            raise ValueError(f"steps.{key}.queue cannot be {written.queue!r}. {suggestion(written.queue, file.queues)}")
        if written.retry and (queue.gpu or written.models):
            raise ValueError(f"step {key} tests on a GPU or a model, where a retry could hide a race. Remove retry.")
        fields: dict[str, Any] = asdict(written) | {"label": written.label or key}
        for step in _expand(Step(key=key, group=key, agents=queue, **fields), models):
            if not _KEY.fullmatch(step.key) or step.key in (*steps, "out"):
                raise ValueError(f"{step.key!r} cannot be a key. Use a new one, of at most 90 of a-z, 0-9, _ and -.")
            for name in step.inputs:
                if name not in steps or steps[name].output is None:
                    raise ValueError(f"step {key} uses {{{name}}}, but no step above it has that key and an {{out}}.")
            steps[step.key] = step
    return list(steps.values())


def _with_new_names(value: object, path: tuple[str, ...] = ()) -> object:
    """The first release's names become today's, in their own order, which is that of the options in the command."""
    if not isinstance(value, dict):
        return value
    names = _RENAMED.get(path[2:], {}) if len(path) > 1 and path[0] == "steps" else {}
    for old, new in names.items():
        if old in value and new in value:
            raise ValueError(f"{'.'.join(path)} has both {new} and its old name, {old}. Remove the old one.")
    return {names.get(name, name): _with_new_names(inner, (*path, name)) for name, inner in value.items()}


def _expand(step: Step, models: Sequence[Model]) -> Iterator[Step]:
    if step.models is None:
        yield step
        return
    for model in models:
        if model.large == (step.models == "large"):
            key = f"{step.key}-{re.sub(r'[^a-z0-9]+', '-', model.id.lower())}"
            ruled_out = "--require-weights" if model.stand_in_only else ""
            options = {when: kept for when, words in step.options.items() if (kept := words.replace(ruled_out, ""))}
            env = {**step.env, "TEST_DIST_MODEL": model.id}
            yield replace(step, key=key, label=f"{step.label}: {model.id}", env=env, options=options)
