"""Fill the build cache for a machine with no network, show what it holds, or prune it."""

import sys
import time
from datetime import timedelta

from build_tools.arguments import values
from build_tools.arguments.checkout import checkout
from build_tools.arguments.content import CrossContent
from build_tools.arguments.parser import option
from build_tools.descriptions.locks import Locks
from build_tools.descriptions.pins import read_pins
from build_tools.fetch.store import Store
from build_tools.fetch.wheelhouse import wheelhouse
from build_tools.making.wheel.inputs import BuildInputs
from build_tools.support.cache import Cache, Item
from build_tools.support.console import log

_DAY_S = 24 * 3600


def show() -> None:
    """list the entries with their sizes (the default)"""
    cache = Cache.from_environment()
    _print(list(cache.items()), f"in {cache.root}")


def fill(
    content: CrossContent,
    python: str = option(
        None,
        "the Python of the machine that will build (default: this one)",
        choices=read_pins(Locks.own().root).pythons,
        default="{}.{}".format(*sys.version_info),
    ),
) -> None:
    """download all that `build_wheel --offline` needs, and print the folder"""
    project, store = checkout(), Store()
    BuildInputs(project, content.options()).fill_cache()
    wheelhouse(store, project.locks.tool, "build", project.pins["python"])  # for --container
    for lock in project.pins.settings.offline_locks:
        wheelhouse(store, project.locks, lock, python)
    log.info("Copy downloads/ and wheelhouses/ of this folder into ENGINE_BUILD_CACHE on the other machine.")
    print(store.cache.root)


def prune(
    days: timedelta = option("DAYS", "how long unused; 0 removes everything (default: 30)", values.days, default="30"),
) -> None:
    """remove the entries that have not been used lately"""
    cache = Cache.from_environment()
    _print(cache.prune(days.total_seconds()), f"removed from {cache.root}")


run, ACTIONS = show, (show, fill, prune)


def _print(items: list[Item], summary: str) -> None:
    for item in (item for item in items if item.kind != "logs"):
        # A download's folder is named by its hash, and the file in it says more.
        name = next(item.path.glob("*-*-*.*"), item.path).name if item.kind == "downloads" else item.path.name
        print(f"{item.size / 1e6:9.1f} MB  {(time.time() - item.last_used) / _DAY_S:4.0f} days  {item.kind:12}  {name}")
    if logs := [item.size for item in items if item.kind == "logs"]:
        print(f"{sum(logs) / 1e6:9.1f} MB  {'':9}  {'logs':12}  {len(logs)} in all")
    print(f"{sum(item.size for item in items) / 1e6:9.1f} MB  {summary}")
