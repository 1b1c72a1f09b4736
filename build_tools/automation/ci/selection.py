"""Chooses steps, and says why."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from build_tools.automation.ci.changes import Changes
from build_tools.automation.ci.table import Step, StepTable
from build_tools.support.errors import UsageError


def select(table: StepTable, changes: Changes) -> list[Step]:
    """Return the steps that these changes call for, in the table's order."""
    files = [file for file in changes.files if not _matches(file, table.run_nothing)]
    everything = changes.summary if changes.everything else _reason_for_everything(table, changes.files, files)
    reasons = {}
    for step in table.steps:
        if step.when == "always":
            reasons[step.key] = "it always runs"
        elif step.when == changes.occasion:
            reasons[step.key] = changes.summary
        elif step.when == "main" and changes.on_main:
            reasons[step.key] = "this is a build of the default branch"
        elif step.when != "change":
            continue
        elif everything:
            reasons[step.key] = everything
        elif hits := [file for file in files if _matches(file, step.paths)]:
            reasons[step.key] = f"{_name(hits)} changed"
    return _with_inputs(table, reasons)


def select_by_key(table: StepTable, keys: Sequence[str]) -> list[Step]:
    """Return the named steps and those whose artifacts they use. A heading names its step for every model."""
    known = dict.fromkeys(name for step in table.steps for name in (step.group, step.key))
    if unknown := [key for key in keys if key not in known]:
        raise UsageError(f"there is no step {unknown[0]!r}. The steps are: {', '.join(known)}.")
    return _with_inputs(
        table, {step.key: "it was asked for" for step in table.steps if {step.key, step.group} & {*keys}}
    )


def _reason_for_everything(table: StepTable, all_files: Sequence[str], files: Sequence[str]) -> str | None:
    if hits := [file for file in all_files if _matches(file, table.run_everything)]:
        return f"{_name(hits)} changed, which affects every step"
    # A step that takes any file says nothing of which others that file needs.
    rules = [pattern for step in table.steps for pattern in step.paths if pattern != "*"]
    if strays := [file for file in files if not _matches(file, rules)]:
        return f"no rule covers {_name(strays)}"
    return None


def _with_inputs(table: StepTable, chosen: Mapping[str, str]) -> list[Step]:
    reasons = dict(chosen)
    for step in reversed(table.steps):
        if step.key in reasons:
            reasons |= {key: f"{step.key} uses its artifacts" for key in step.inputs if key not in chosen}
    return [replace(step, reason=reasons[step.key]) for step in table.steps if step.key in reasons]


def _matches(file: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(file, pattern) or fnmatchcase(file, f"{pattern.rstrip('/')}/*") for pattern in patterns)


def _name(files: Sequence[str]) -> str:
    # A file's name can hold line breaks and terminal escapes.
    first = files[0] if files[0].isprintable() else ascii(files[0])
    return first if len(files) == 1 else f"{first} and {len(files) - 1} more"
