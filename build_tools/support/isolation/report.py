"""Results as a table or a Buildkite annotation for people, and as JUnit XML for machines."""

import html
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

from build_tools.support import buildkite
from build_tools.support.console import log
from build_tools.support.errors import ToolError
from build_tools.support.files import write_text
from build_tools.support.isolation.job import NOTE_VARIABLE, Result, Status
from build_tools.support.process import run

_TAIL_BYTES = 64 << 10
_MOST_NOTES, _LONGEST_NOTE = 50, 1000  # which keep an annotation far below Buildkite's limit of 1 MiB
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


def log_tail(path: Path) -> str:
    """The end of a log, without colour codes."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return _COLOUR_CODE.sub("", file.read().decode(errors="replace"))


def shortened(notes: Sequence[str]) -> list[str]:
    rest = [f"and {len(notes) - _MOST_NOTES} more, which the log has"] if len(notes) > _MOST_NOTES else []
    return [note[:_LONGEST_NOTE] for note in notes[:_MOST_NOTES]] + rest


def pass_on(notes: Sequence[str], *, failed: bool) -> None:
    """Give notes to the job that this process is part of, or else to the page of the Buildkite build."""
    if path := os.environ.get(NOTE_VARIABLE):
        with Path(path).open("a", encoding="utf-8") as file:
            file.writelines(f"{note}\n" for note in notes)
    elif notes and buildkite.is_job():
        text = "\n  ".join([os.environ.get("BUILDKITE_LABEL", "A step"), *shortened(notes)])
        command = ["buildkite-agent", "annotate", f"--style={'error' if failed else 'warning'}"]
        command.append(f"--context=notes-{os.environ.get('BUILDKITE_JOB_ID', '')}")
        try:
            run(command, stdin=f"<pre>{html.escape(text)}</pre>\n")  # Inside <pre>, Markdown reads nothing.
        except ToolError as error:  # The step's own result matters more.
            log.warning("Warning: the build could not be annotated: %s", error)


def write_junit(suite: str, results: Sequence[Result], path: Path) -> None:
    """Write one test case a result. Notes are both properties and output, since viewers show one or the other."""
    root, seconds = ET.Element("testsuites"), sum(result.seconds for result in results)
    element = ET.SubElement(root, "testsuite", name=suite, tests=str(len(results)), errors="0", time=f"{seconds:.3f}")
    for result in results:
        case = ET.SubElement(element, "testcase", classname=suite, name=result.name, time=f"{result.seconds:.3f}")
        if result.notes:
            properties = ET.SubElement(case, "properties")
            for note in result.notes:
                ET.SubElement(properties, "property", name="note", value=note)
        message = "; ".join([str(result), *result.notes])
        if result.status is Status.NOT_RUN:
            ET.SubElement(case, "skipped", message=message)
        elif result.status.is_failure:
            failure = ET.SubElement(case, "failure", type=result.status.value, message=message)
            failure.text = log_tail(result.log) if result.log else None
        ET.SubElement(case, "system-out").text = "\n".join(result.notes)
    element.set("failures", str(len(element.findall("*/failure"))))
    element.set("skipped", str(len(element.findall("*/skipped"))))
    ET.indent(root)
    document = _NOT_XML.sub("\ufffd", ET.tostring(root, encoding="unicode"))
    write_text(path, f'<?xml version="1.0" encoding="utf-8"?>\n{document}\n')
