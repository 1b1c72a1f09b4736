"""Check a wheel's attestation: its signature, its signer and the wheel's hash. With a key, this uses no network.

A pull request's jobs sign as the pipeline too. So --identity passes only the commit that --commit names or, in a clone,
one that is on the default branch or a tag.
"""

import re
import sys
from contextlib import redirect_stdout
from pathlib import Path

from build_tools.arguments.parser import argument, flag, option
from build_tools.arguments.values import IDENTITY, KEYS, reader
from build_tools.audit.report import printable
from build_tools.descriptions.project import Project
from build_tools.shipping.provenance.attestation import require_trusted_commit, verify
from build_tools.shipping.reproduce.verify import rebuild_wheel
from build_tools.support.errors import UsageError

# Whoever writes a pull request can choose the first digits of its hash.
_commit = reader(
    lambda text: digits if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", digits := text.strip().lower()) else None,
    "a whole commit hash. `git rev-parse` prints all 40 digits",
)


def run(
    wheel: Path = argument("WHEEL"),
    key: list[Path] = KEYS,
    identity: str | None = IDENTITY,
    commit: str | None = option("SHA", "the commit that it must have been built from", _commit),
    rebuild: bool = flag("also build its commit again, from this clone, and compare the bytes"),
    source: str | None = option("SPEC", "for a wheel of build_extension: where its source is now"),
) -> None:
    if not (key or identity):
        raise UsageError("say whose signature counts, with --key or --identity.")
    if source is not None and not rebuild:
        raise UsageError("--source goes with --rebuild.")
    found = verify(wheel, key, identity)
    if commit or identity:
        require_trusted_commit(found, commit, Path.cwd())
    if rebuild:
        with redirect_stdout(sys.stderr):  # Differences are part of the error here, and no result.
            rebuild_wheel(wheel, _project_here, source, Path("reports/reproduce").absolute())
    facts = {
        "verified": f"{found.sha256}  {wheel.name}",
        "signer": found.signer,
        "builder": found.builder,
        "job": found.job,
        "commit": f"{found.commit or 'unknown'}{', with uncommitted changes' if found.dirty else ''}",
        "rebuilt": rebuild and "the same bytes",
    }
    print(*(printable(f"{name:<8} {fact}") for name, fact in facts.items() if fact), sep="\n")


def _project_here() -> Project:
    if not Path("pyproject.toml").is_file():
        raise UsageError("--rebuild needs the wheel's source. Run it at the root of a clone that has its commit.")
    return Project.load(Path.cwd())
