"""Build again under changed conditions, and compare the bytes.

Without FILE, builds this checkout's wheel and sdist twice. With FILE, rebuilds that wheel from the record inside it.
The second build shares only downloads with the first. On a difference, names the member and the ELF section.
"""

from pathlib import Path

from build_tools.arguments.checkout import ROOT, checkout
from build_tools.arguments.content import CrossContent
from build_tools.arguments.parser import argument, option
from build_tools.shipping.reproduce.verify import build_twice, rebuild_wheel
from build_tools.support.errors import UsageError


def run(
    content: CrossContent,
    wheel: Path | None = argument("FILE", "a wheel to rebuild", nargs="?"),
    source: str | None = option("SPEC", "for a wheel of build_extension: where its source is now"),
) -> None:
    """Print the hashes that both builds have, or the differences."""
    evidence = ROOT / "reports" / "reproduce"
    if wheel:
        content.refuse("A wheel is rebuilt with the options in its record")
        hashes = rebuild_wheel(wheel, checkout, source, evidence)
    elif source is not None:
        raise UsageError("--source goes with a wheel of build_extension.")
    else:
        hashes = build_twice(checkout(), content.options(), evidence)
    for name, sha256 in hashes.items():
        print(f"reproduced {sha256}  {name}")
