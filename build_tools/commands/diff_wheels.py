"""Say what differs between any two wheels, without running either.

Build records, pins and dependencies come first, then members, ELF sections, symbols and GPU architectures, and last
how the two are packed. Exits 0 if the files are the same, and 1 if they differ.
"""

from dataclasses import asdict
from itertools import groupby
from json import dumps
from pathlib import Path

from build_tools.arguments.parser import argument, flag
from build_tools.audit.report import printable
from build_tools.shipping.reproduce.compare import compare

FORMAT_VERSION = 1
_SHOWN_OF_A_KIND, _SHOWN_OF_PACKING = 30, 5


def run(
    first: Path = argument("A"),
    second: Path = argument("B"),
    json: bool = flag("print every difference in full, as JSON"),
) -> int:
    found = compare(first, second)
    if json:
        document = {"format_version": FORMAT_VERSION, "first": first.name, "second": second.name}
        print(dumps(document | {"same": not found, "differences": list(map(asdict, found))}, indent=2))
        return int(bool(found))
    for kind, group in groupby(found, key=lambda each: each.kind):
        print(f"{kind}:")
        differences = list(group)
        shown = _SHOWN_OF_PACKING if kind == "packing" else _SHOWN_OF_A_KIND
        for each in differences[:shown]:
            print(printable(f"  {each.subject}: {each.text}"))
        if others := differences[shown:]:
            print(f"  ... and {len(others)} more, which --json lists")
    if not found:
        print("The two files are the same.")
    elif all(each.kind == "packing" for each in found):
        print("The content is the same, and only packed differently.")
    return int(bool(found))
