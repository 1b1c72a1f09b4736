"""The page for people: each package's newest wheel by torch and Python, with the command that installs it."""

import re
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.utils import parse_wheel_filename

from build_tools.shipping.index.channels import Channel
from build_tools.shipping.index.listing import Entry
from build_tools.support.console import log

# Each page's wheels, oldest first, by channel and project. None stands for DIR/simple/.
Offers = Mapping[Channel | None, Mapping[str, Sequence[Entry]]]

_MARK = '<meta name="generator" content="pinion-build">'
_START = f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">{_MARK}<meta name="viewport" content="width=device-width">
<title>Wheels</title>
<style>
:root {{ color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }}
body {{ margin: 2rem auto; padding: 0 1rem; max-width: 80rem }}
table {{ border-collapse: collapse; width: 100% }}
th, td {{ padding: .4rem .8rem; text-align: left; vertical-align: top; white-space: nowrap }}
tbody {{ border-top: 1px solid #8886 }}
td:last-child {{ white-space: normal; min-width: 20rem }}
small {{ display: block; opacity: .7 }}
code {{ font-size: 13px; overflow-wrap: anywhere; user-select: all }}
</style></head><body>
<h1>Wheels</h1>
<p>Take the row for your torch, which this prints:
<code>python -c "import torch; print(torch.__version__, torch.version.cuda)"</code></p>
<p>A command asks no other index, so install the package's other dependencies first. One click selects it.</p>
"""
# Only the browser knows the index's address.
_END = """<script>
const address = new URL(".", location).href.replaceAll("'", "%27");
for (const each of document.querySelectorAll(".address")) each.textContent = address;
</script></body></html>
"""


def front_page(path: Path, offers: Offers) -> dict[Path, str]:
    if path.exists() and _MARK.encode() not in path.read_bytes():
        log.info("%s is your own, and is left as it is. Remove it to get a table of the wheels.", path)
        return {}
    rows = {name: _rows(name, offers) for name in offers[None]}
    columns = {python for found in rows.values() for _, _, cells in found for python in cells}
    pythons = sorted(columns, key=lambda name: ([*map(int, re.findall(r"\d+", name))], name))
    headings = "".join(f"<th>{escape(name)}</th>" for name in ("Package", "torch", *pythons, "Command"))
    lines = [f"<table><thead><tr>{headings}</tr></thead>"]
    for name, found in rows.items():
        lines.append("<tbody>")
        for number, (channel, entries, cells) in enumerate(found):
            page = f"{channel}/simple/{name}/index.html" if channel else f"simple/{name}/index.html"
            torch = f"{channel.torch} {channel.build}" if channel else _shortest(entries[-1].requires_torch)
            command = f"pip install --no-index --find-links '<span class=address>ADDRESS/</span>{page}' {name}"
            row = [f'<a href="{page}">{escape(torch)}</a>', *(cells.get(python, "") for python in pythons)]
            row.append(f"<code>{command}{' --pre' * entries[-1].version.is_prerelease}</code>")
            heading = f"<th rowspan={len(found)}>{name}</th>" * (number == 0)
            lines.append(f"<tr>{heading}{''.join(f'<td>{cell}</td>' for cell in row)}</tr>")
        lines.append("</tbody>")
    return {path: _START + "\n".join([*lines, "</table>", _END])}


def _rows(name: str, offers: Offers) -> list[tuple[Channel | None, Sequence[Entry], dict[str, str]]]:
    """A channel that only repeats DIR/simple/ gets none."""
    found = [(channel, each[name]) for channel, each in offers.items() if each.get(name)]
    return [(channel, own, _cells(own)) for channel, own in found if not channel or own != offers[None][name]]


def _shortest(requirement: str) -> str:
    """Without the clauses that others imply, as a build's >=2.14 does its project's >=2.10."""
    kept = sorted(SpecifierSet(requirement), key=str)
    for clause in kept.copy():
        others = SpecifierSet(each for each in kept if each is not clause)
        if others.to_range().is_subset(SpecifierSet([clause]).to_range()):
            kept.remove(clause)
    return ",".join(map(str, kept)) or "any"


def _cells(entries: Sequence[Entry]) -> dict[str, str]:
    """For each Python, the newest version and the processors that it is for."""
    found: dict[str, dict[str, set[str]]] = {}
    for entry in entries:
        _, version, _, tags = parse_wheel_filename(entry.filename)
        for tag in tags:
            processor = re.sub(r"^(many)?linux\d*(_\d+_\d+)?_", "", tag.platform)
            found.setdefault(_python(tag), {}).setdefault(version.public, set()).add(processor)
    newest = {python: versions.popitem() for python, versions in found.items()}
    return {
        python: f"{escape(version)}<small>{escape(', '.join(sorted(processors - {'any'})))}</small>"
        for python, (version, processors) in newest.items()
    }


def _python(tag: Tag) -> str:
    if not (match := re.fullmatch(r"cp(\d)(\d+)", tag.interpreter)):
        return "Any Python" if tag.interpreter.startswith("py") else tag.interpreter
    return f"Python {match[1]}.{match[2]}{'t' * tag.abi.endswith('t')}{'+' * tag.abi.startswith('abi3')}"
