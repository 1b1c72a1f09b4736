"""Generate locks/ from the pins in pyproject.toml, or check them."""

from dataclasses import astuple

from build_tools.arguments.checkout import ROOT
from build_tools.arguments.parser import flag, option
from build_tools.descriptions.derived import require_no_drift
from build_tools.descriptions.pins import read_pins
from build_tools.fetch.store import Store
from build_tools.resolve.advisories import advisories, locked_releases
from build_tools.resolve.outdated import outdated as outdated_pins
from build_tools.resolve.update import regenerate
from build_tools.resolve.versions import all_versions, changes
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError, how_to
from build_tools.support.isolation import print_table


def run(
    check: bool = flag("name what has drifted; needs no network, writes nothing", one_of="mode"),
    bump: str | None = option(
        "NAME[==VERSION]",
        "first move one package to that version, or to the newest that fits; on failure nothing is changed",
        one_of="mode",
    ),
    outdated: bool = flag("show what could move, and what holds it back", one_of="mode"),
    audit: bool = flag("fail if a locked package has a known vulnerability", one_of="mode"),
    ignore: list[str] = option("ID", "an advisory that --audit accepts"),
) -> None:
    if ignore and not audit:
        raise UsageError("--ignore goes with --audit.")
    if check:
        require_no_drift(read_pins(ROOT))
        log.info("The locks match pyproject.toml.")
    elif outdated:
        _outdated()
    elif audit:
        _audit(set(ignore))
    else:
        _regenerate(bump)


def _regenerate(bump: str | None) -> None:
    before = all_versions(read_pins(ROOT))
    changed = regenerate(ROOT, Store(), bump)
    for name in changed:
        print(name)
    for name, old, new in changes(before, all_versions(read_pins(ROOT))):
        print(f"{name} {old} -> {new}")
    log.info("%d files changed.", len(changed))


def _outdated() -> None:
    require_no_drift(pins := read_pins(ROOT))
    rows = [
        (name, current, "-" if fits == current else fits, newest or "(no pin)", held_by)
        for name, current, fits, newest, held_by in map(astuple, outdated_pins(pins, Store()))
    ]
    if rows:
        print_table(("Package", "Now", "Could move to", "Newest", "Held back by"), rows)
    log.info("--bump NAME moves one." if rows else "Everything is at its newest release.")


def _audit(ignored: set[str]) -> None:
    releases = locked_releases(read_pins(ROOT))
    log.info("Checking %d locked releases", len(releases))
    found = list(advisories(releases))
    rows = [
        (
            *(each.package, each.version, " ".join(each.names), " ".join(each.fixed_in) or "no release"),
            *(" ".join(each.locks), "ignored" if ignored.intersection(each.names) else ""),
        )
        for each in found
    ]
    if rows:
        print_table(("Package", "Version", "Advisory", "Fixed in", "Locks", ""), rows)
    for stale in sorted(ignored.difference(*(each.names for each in found))):
        log.warning("Warning: %s affects no locked package, so it need not be ignored.", stale)
    if packages := sorted({each.package for each in found if ignored.isdisjoint(each.names)}):
        raise ToolError(
            f"known vulnerabilities in {', '.join(packages)}. "
            f"Move each with {how_to('pins', '--bump NAME')}, or accept an advisory with --ignore ID."
        )
    log.info("No known vulnerability%s.", " but those ignored" * bool(found))
