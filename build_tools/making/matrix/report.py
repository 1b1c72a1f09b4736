"""What came of the cells: as a table, as JUnit XML and as JSON."""

from collections.abc import Sequence
from pathlib import Path

from build_tools.audit.report import printable
from build_tools.making.matrix.run import Outcome
from build_tools.support.files import to_json
from build_tools.support.isolation import Result, Status, print_table
from build_tools.support.isolation.report import write_junit

FORMAT_VERSION = 1


def print_outcomes(outcomes: Sequence[Outcome]) -> None:
    def row(each: Outcome) -> list[str]:
        result = "FAILED" if each.error else f"passed, {each.how}"
        wheel = each.wheel.name if each.wheel else ""
        return [printable(each.cell.source), each.cell.torch, each.cell.choices.python, result, wheel]

    print_table(["Package", "torch", "Python", "Result", "Wheel"], map(row, outcomes))
    unchecked: dict[str, dict[str, None]] = {}
    for each in outcomes:
        for note in () if each.error else each.unchecked:
            unchecked.setdefault(note, {})[each.cell.source] = None
    for note, sources in unchecked.items():
        print(printable(f"Not checked for {', '.join(sources)}: {note}."))
    for each in (each for each in outcomes if each.error):
        lines = [f"FAILED: {each.cell.name}", *(f"  {line}" for line in each.error.splitlines()), f"  Log: {each.log}"]
        print("", *map(printable, lines), sep="\n")
    if any(" --" in each.error for each in outcomes):
        print("\nAn option of build_extension is a key of the [[package]] here, as `patches` is for --patch.")
    print(f"\n{sum(not each.error for each in outcomes)} of {len(outcomes)} cells passed.")


def save_junit(outcomes: Sequence[Outcome], path: Path) -> None:
    def result(each: Outcome) -> Result:
        status, notes = (Status.FAILED, [each.error]) if each.error else (Status.PASSED, each.unchecked)
        log = each.log if each.log and each.log.exists() else None
        return Result(each.cell.name, status, each.seconds, notes=tuple(notes), log=log)

    write_junit("build_matrix", list(map(result, outcomes)), path)


def as_json(outcomes: Sequence[Outcome]) -> str:
    cells = [
        {
            "source": each.cell.source,
            "torch": each.cell.torch,
            "python": each.cell.choices.python,
            "passed": not each.error,
            "wheel": each.wheel and str(each.wheel),
            "how": each.how or None,
            "error": each.error or None,
            "log": each.log and str(each.log),
            "unchecked": each.unchecked,
        }
        for each in outcomes
    ]
    return to_json({"format_version": FORMAT_VERSION, "passed": all(cell["passed"] for cell in cells), "cells": cells})
