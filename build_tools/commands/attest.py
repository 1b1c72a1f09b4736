"""Sign a wheel's provenance into a file beside it, and print that file's path.

Run it where the wheel was built: it says that this machine built it. Without a key it signs as the Buildkite job,
through Sigstore. With a key it uses no network.
"""

from pathlib import Path

from build_tools.arguments.parser import argument, option
from build_tools.shipping.provenance.attestation import attest


def run(
    wheels: list[Path] = argument("WHEEL"),
    key: Path | None = option("PEM", "the file of a P-256 private key", variable="ENGINE_SIGNING_KEY"),
) -> None:
    for wheel in wheels:
        print(attest(wheel, key))
