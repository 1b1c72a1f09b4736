"""Fill the build cache for a machine with no network, show what it holds, or prune it."""

import argparse
import logging
import sys
import time

from build_tools.commands._checkout import checkout
from build_tools.commands._options import add_content_options, build_options, days
from build_tools.descriptions.locks import Locks
from build_tools.descriptions.pins import read_pins
from build_tools.fetch.store import Store
from build_tools.fetch.wheelhouse import wheelhouse
from build_tools.making.wheel.inputs import gather_inputs
from build_tools.support.cache import Cache, Item

log = logging.getLogger(__name__)

_DAY_S = 24 * 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    actions.add_parser("show", help="list the entries with their sizes (the default)")

    fill = actions.add_parser("fill", help="download all that `build_wheel --offline` needs, and print the folder")
    add_content_options(fill)
    fill.add_argument(
        "--python",
        choices=read_pins(Locks.own().root).pythons,
        default="{}.{}".format(*sys.version_info),
        help="the Python of the machine that will build (default: this one)",
    )

    prune = actions.add_parser("prune", help="remove the entries that have not been used lately")
    prune.add_argument("--days", type=days, default="30", help="how long unused; 0 removes everything (default: 30)")


def run(args: argparse.Namespace) -> None:
    cache = Cache.from_environment()
    if args.action == "fill":
        _fill(args, cache)
    elif args.action == "prune":
        _print(cache.prune(args.days.total_seconds()), f"removed from {cache.root}")
    else:
        _print(list(cache.items()), f"in {cache.root}")


def _fill(args: argparse.Namespace, cache: Cache) -> None:
    project, store = checkout(), Store(cache)
    gather_inputs(project, build_options(args)).fill_cache()
    wheelhouse(store, project.locks.tool, "build", project.pins["python"])  # for --container
    if "tools" in project.pins.lock_groups:  # in which nox runs the verbs
        wheelhouse(store, project.locks, "tools", args.python)
    log.info("Copy downloads/ and wheelhouses/ of this folder into ENGINE_BUILD_CACHE on the other machine.")
    print(cache.root)


def _print(items: list[Item], summary: str) -> None:
    for item in items:
        # A download's folder is named by its hash, and the file in it says more.
        name = next(item.path.glob("*-*-*.*"), item.path).name if item.kind == "downloads" else item.path.name
        print(f"{item.size / 1e6:9.1f} MB  {(time.time() - item.last_used) / _DAY_S:4.0f} days  {item.kind:12}  {name}")
    print(f"{sum(item.size for item in items) / 1e6:9.1f} MB  {summary}")
