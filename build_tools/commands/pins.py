"""Generate locks/ from the pins in pyproject.toml, or check them."""

import argparse
import logging
from dataclasses import astuple

from build_tools.commands._checkout import ROOT
from build_tools.descriptions.derived import require_no_drift
from build_tools.descriptions.pins import read_pins
from build_tools.support.errors import ToolError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="name what has drifted; needs no network, writes nothing")
    mode.add_argument(
        "--bump",
        metavar="NAME[==VERSION]",
        help="first move one package to that version, or to the newest that fits; on failure nothing is changed",
    )
    mode.add_argument("--outdated", action="store_true", help="show what could move, and what holds it back")
    mode.add_argument("--audit", action="store_true", help="fail if a locked package has a known vulnerability")
    parser.add_argument("--ignore", action="append", default=[], metavar="ID", help="an advisory that --audit accepts")


def run(args: argparse.Namespace) -> None:
    if args.ignore and not args.audit:
        args.refuse("--ignore goes with --audit")
    if args.check:
        require_no_drift(read_pins(ROOT))
        log.info("The locks match pyproject.toml.")
    elif args.outdated:
        _outdated()
    elif args.audit:
        _audit(set(args.ignore))
    else:
        _regenerate(args.bump)


# Each imports for itself, so that --check runs without the resolvers' libraries.
def _regenerate(bump: str | None) -> None:
    from build_tools.fetch.store import Store
    from build_tools.resolve.update import regenerate
    from build_tools.resolve.versions import all_versions, changes

    before = all_versions(read_pins(ROOT))
    changed = regenerate(ROOT, Store(), bump)
    for name in changed:
        print(name)
    for name, old, new in changes(before, all_versions(read_pins(ROOT))):
        print(f"{name} {old} -> {new}")
    log.info("%d files changed.", len(changed))


def _outdated() -> None:
    from build_tools.fetch.store import Store
    from build_tools.resolve.outdated import outdated
    from build_tools.support.isolation import print_table

    require_no_drift(pins := read_pins(ROOT))
    rows = [
        (name, current, "-" if fits == current else fits, newest or "(no pin)", held_by)
        for name, current, fits, newest, held_by in map(astuple, outdated(pins, Store()))
    ]
    if rows:
        print_table(("Package", "Now", "Could move to", "Newest", "Held back by"), rows)
    log.info("--bump NAME moves one." if rows else "Everything is at its newest release.")


def _audit(ignored: set[str]) -> None:
    from build_tools.resolve.advisories import advisories, locked_releases
    from build_tools.support.isolation import print_table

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
            "Move each with `nox -s pins -- --bump NAME`, or accept an advisory with --ignore ID."
        )
    log.info("No known vulnerability%s.", " but those ignored" * bool(found))
