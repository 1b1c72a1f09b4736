"""Results as a table for people and as JUnit XML for machines."""

import os
import re
import sys
import xml.etree.ElementTree as ET
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from build_tools.support.files import write_text
from build_tools.support.isolation.job import Result, Status
from build_tools.support.isolation.notes import STAND_IN, has_note

_TAIL_BYTES = 64 << 10
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print plain text cells on standard output. Away from a terminal no cell is wrapped, so logs can be searched."""
    columns = (Column(header, overflow="fold") for header in headers)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    if sys.stdout.isatty():
        Console().print(table)
    else:
        console = Console(width=10_000)
        with console.capture() as capture:
            console.print(table)
        print("\n".join(line.rstrip() for line in capture.get().splitlines()), flush=True)


def log_tail(log: Path) -> str:
    """The end of a log, without colour codes."""
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return _COLOUR_CODE.sub("", file.read().decode(errors="replace"))


def describe(result: Result) -> str:
    """The status in words, with a failure's exit status, and with whatever makes a pass worth less."""
    text = result.status.value
    if result.status is Status.FAILED and result.exit_code:
        text = f"failed (exit {result.exit_code})"
    return f"{text} on stand-in weights" if has_note(result.notes, STAND_IN) else text


def write_junit(suite: str, results: Sequence[Result], path: Path) -> None:
    """Write one test case a result. Notes are both properties and output, since viewers show one or the other."""
    root = ET.Element("testsuites")
    element = ET.SubElement(
        root,
        "testsuite",
        name=suite,
        tests=str(len(results)),
        failures=str(sum(result.status.is_failure for result in results)),
        errors="0",
        skipped=str(sum(result.status is Status.NOT_RUN for result in results)),
        time=f"{sum(result.seconds for result in results):.3f}",
    )
    for result in results:
        case = ET.SubElement(element, "testcase", classname=suite, name=result.name, time=f"{result.seconds:.3f}")
        if result.notes:
            properties = ET.SubElement(case, "properties")
            for note in result.notes:
                ET.SubElement(properties, "property", name="note", value=note)
        message = "; ".join([describe(result), *result.notes])
        if result.status is Status.NOT_RUN:
            ET.SubElement(case, "skipped", message=message)
        elif result.status.is_failure:
            failure = ET.SubElement(case, "failure", type=result.status.value, message=message)
            failure.text = log_tail(result.log) if result.log else None
        ET.SubElement(case, "system-out").text = "\n".join(result.notes)
    ET.indent(root)
    document = _NOT_XML.sub("\ufffd", ET.tostring(root, encoding="unicode"))
    write_text(path, f'<?xml version="1.0" encoding="utf-8"?>\n{document}\n')
