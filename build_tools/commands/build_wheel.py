"""Build the wheel from the pins, audit it, and print its path."""

import resource
from dataclasses import asdict
from pathlib import Path

from build_tools.arguments.checkout import ROOT, checkout
from build_tools.arguments.content import CrossContent
from build_tools.arguments.parser import flag, option
from build_tools.arguments.values import output_file, output_folder
from build_tools.making.wheel.build import build_wheel, deliver, start_build
from build_tools.support.files import to_json, write_text


def run(
    content: CrossContent,
    out: Path = option("DIR", "where to put it (default: dist)", output_folder, default=ROOT / "dist"),
    container: bool = flag("build through cibuildwheel, on Docker or podman"),
    offline: bool = flag("use the cache alone, or list what it lacks"),
    release: bool = flag("refuse all but a clean, full clone at a release tag"),
    sdist: bool = flag("also build the sdist, and print its path on a second line"),
    symbols: bool = flag("also pack the libraries' symbols, and print that path last"),
    timings: Path | None = option("FILE", "write each phase's time there, as JSON", output_file),
) -> None:
    inputs = start_build(checkout(), content.options(offline=offline, release=release))
    cache = inputs.store.cache
    print(wheel := build_wheel(inputs, out, container=container))
    if sdist:
        from build_tools.making.wheel.sdist import build_sdist

        with cache.scratch() as scratch:
            print(deliver(build_sdist(checkout(), scratch, release=release), out, cache)[0])
    if symbols:
        from build_tools.making.wheel.assemble import build_symbols

        with cache.scratch() as scratch:
            print(deliver(build_symbols(inputs, wheel, scratch), out, cache)[0])
    if timings:
        peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        write_text(timings, to_json({"format_version": 1, **asdict(inputs.timings), "peak_memory": peak_memory}))
