"""Reads .buildkite/steps.toml, whose opening comment describes the format."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from build_tools.automation.dist_tests.models import Model
from build_tools.support.errors import UsageError
from build_tools.support.files import TOMLDecodeError, parse_toml, read_text

FORMAT_VERSION = 1
TABLE = Path(".buildkite/steps.toml")
ARTIFACTS = Path("dist/ci")

# Buildkite takes keys of 100 characters, and a block step's key adds a prefix.
_KEY = re.compile(r"[a-z][a-z0-9_-]{0,89}")
_FOLDER = re.compile(rf"(?<!\$)\{{({_KEY.pattern})\}}")
_OPTIONAL_FIELDS = {
    "label": str,
    "paths": list,
    "when": str,
    "queue": str,
    "options": dict,
    "models": str,
    "env": dict,
    "secrets": list,
    "needs_container": bool,
    "approval": str,
    "retry": bool,
}
_CHOICES = {
    "when": ("change", "always", "main", "nightly", "release"),
    "models": ("small", "large"),
    "options": ("buildkite", "container", "release"),
}
# The names in a table of the first release, and what each is called now.
_RENAMED = {"needs_engine": "needs_container", "options.engine": "options.container"}
_KINDS = {str: "a string", int: "a positive number", bool: "true or false", list: "a list of strings", dict: "a table"}


@dataclass(frozen=True)
class Queue:
    name: str
    gpu: bool = False
    concurrency: int | None = None


@dataclass(frozen=True)
class Step:
    """`group` is the step's heading in the table, which is also its key unless it is one of a step for each model."""

    key: str
    group: str
    label: str
    run: str
    queue: Queue
    minutes: int
    when: str
    paths: Sequence[str]
    options: Mapping[str, str]
    env: Mapping[str, str]
    secrets: Sequence[str]
    needs_container: bool
    approval: str | None
    retry: bool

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
        text = " ".join([self.run, *(words for condition, words in self.options.items() if condition in conditions)])
        return _FOLDER.sub(lambda match: str(ARTIFACTS / (self.key if match[1] == "out" else match[1])), text)

    def _folders(self) -> list[str]:
        return list(dict.fromkeys(_FOLDER.findall(" ".join([self.run, *self.options.values()]))))


@dataclass(frozen=True)
class Table:
    steps: Sequence[Step]
    run_everything: Sequence[str]
    run_nothing: Sequence[str]


def read_table(path: Path, models: Sequence[Model]) -> Table:
    try:
        return _table(parse_toml(read_text(path)), models)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. `git restore {TABLE}` brings it back.") from None
    except TOMLDecodeError as error:
        raise UsageError(f"{path}: {error}. Correct the TOML there.") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def _table(data: dict[str, Any], models: Sequence[Model]) -> Table:
    if data.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"it must set format_version = {FORMAT_VERSION}. A newer table needs newer build tools.")
    optional = {"run_everything": list, "run_nothing": list}
    _check("the top level", data, {"format_version": int, "queues": dict, "steps": dict}, optional)
    queues = {}
    for name, fields in data["queues"].items():
        _check(f"queue {name}", fields, {"name": str}, {"gpu": bool, "concurrency": int})
        queues[name] = Queue(**fields)
    steps: dict[str, Step] = {}
    for key, fields in data["steps"].items():
        for step in _expand(_step(key, fields, queues), fields.get("models"), models):
            if not _KEY.fullmatch(step.key) or step.key in (*steps, "out"):
                raise ValueError(f"{step.key!r} cannot be a key. Use a new one, of at most 90 of a-z, 0-9, _ and -.")
            for name in step.inputs:
                if name not in steps or steps[name].output is None:
                    raise ValueError(f"step {key} uses {{{name}}}, but no step above it has that key and an {{out}}.")
            steps[step.key] = step
    return Table(list(steps.values()), data.get("run_everything", []), data.get("run_nothing", []))


def _step(key: str, fields: Any, queues: Mapping[str, Queue]) -> Step:
    where = f"step {key}"
    fields = _with_new_names(where, fields)
    _check(where, fields, {"run": str, "minutes": int}, _OPTIONAL_FIELDS)
    if not fields["run"].strip():
        raise ValueError(f"{where}: run is empty, so the step could never fail.")
    queue = fields.get("queue", "default")
    for name, choices in {**_CHOICES, "queue": tuple(queues)}.items():
        value = queue if name == "queue" else fields.get(name, ())
        if wrong := [word for word in ([value] if isinstance(value, str) else value) if word not in choices]:
            raise ValueError(f"{where}: {name} cannot be {wrong[0]!r}. Use one of {', '.join(choices)}.")
    for name in ("options", "env"):
        _check(f"{where}: {name}", fields.get(name, {}), {}, dict.fromkeys(fields.get(name, {}), str))
    if wrong := [path for path in fields.get("paths", []) if path.startswith(("/", "./", "../")) or "\\" in path]:
        raise ValueError(
            f'{where}: {wrong[0]!r} can match no file. Start from the repository\'s root, as in "csrc/cpu/".'
        )
    if "paths" in fields and fields.get("when", "change") != "change":
        raise ValueError(f'{where}: paths have no effect with when = "{fields["when"]}". Remove one of the two.')
    if fields.get("retry") and (queues[queue].gpu or "models" in fields):
        raise ValueError(f"{where} tests on a GPU or a model, where a second try could hide a race. Remove retry.")
    return Step(
        key=key,
        group=key,
        label=fields.get("label", key),
        run=fields["run"].strip(),
        queue=queues[queue],
        minutes=fields["minutes"],
        when=fields.get("when", "change"),
        paths=fields.get("paths", ["*"]),
        options=fields.get("options", {}),
        env=fields.get("env", {}),
        secrets=fields.get("secrets", []),
        needs_container=fields.get("needs_container", False),
        approval=fields.get("approval"),
        retry=fields.get("retry", False),
    )


def _with_new_names(where: str, fields: object, prefix: str = "") -> object:
    """In their own order, which is that of the options in the command."""
    if not isinstance(fields, dict):
        return fields
    renamed = {}
    for name, value in fields.items():
        new = _RENAMED.get(prefix + name, prefix + name).removeprefix(prefix)
        if new != name and new in fields:
            raise ValueError(f"{where} has both {prefix}{new} and its old name, {prefix}{name}. Remove the old one.")
        renamed[new] = _with_new_names(where, value, f"{prefix}{name}.")
    return renamed


def _expand(step: Step, size: str | None, models: Sequence[Model]) -> Iterator[Step]:
    if size is None:
        yield step
        return
    for model in models:
        if model.large == (size == "large"):
            key = f"{step.key}-{re.sub(r'[^a-z0-9]+', '-', model.id.lower())}"
            ruled_out = "--require-weights" if model.stand_in_only else ""
            options = {when: kept for when, words in step.options.items() if (kept := words.replace(ruled_out, ""))}
            env = {**step.env, "TEST_DIST_MODEL": model.id}
            yield replace(step, key=key, label=f"{step.label}: {model.id}", env=env, options=options)


def _check(where: str, fields: object, required: Mapping[str, type], optional: Mapping[str, type]) -> None:
    if not isinstance(fields, dict):
        raise ValueError(f"{where} must be a table.")
    kinds = {**required, **optional}
    for name, value in fields.items():
        if name not in kinds:
            raise ValueError(f"{where} has the unknown key {name!r}. Use {', '.join(kinds)}.")
        if (
            type(value) is not kinds[name]
            or (type(value) is int and value < 1)
            or (type(value) is list and not all(isinstance(item, str) for item in value))
        ):
            raise ValueError(f"{where}: {name} must be {_KINDS[kinds[name]]}.")
    if missing := [name for name in required if name not in fields]:
        raise ValueError(f"{where} needs {' and '.join(missing)}.")
