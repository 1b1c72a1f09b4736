"""Check a wheel's attestation: its signature, its signer and the wheel's hash. With a key, this uses no network.

A pull request's jobs sign as the pipeline too. So --identity passes only the commit that --commit names or, in a clone,
one that is on the default branch or a tag.
"""

import argparse
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path

from build_tools.audit.report import printable
from build_tools.commands._signers import add_signer_options
from build_tools.descriptions.project import Project
from build_tools.shipping.provenance.attestation import require_trusted_commit, verify
from build_tools.support.errors import UsageError
from build_tools.support.files import expanded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("wheel", type=expanded, metavar="WHEEL")
    add_signer_options(parser, required=True)
    parser.add_argument("--commit", type=_commit, metavar="SHA", help="the commit that it must have been built from")
    parser.add_argument(
        "--rebuild", action="store_true", help="also build its commit again, from this clone, and compare the bytes"
    )
    parser.add_argument("--source", metavar="SPEC", help="for a wheel of build_extension: where its source is now")


def run(args: argparse.Namespace) -> None:
    if args.source is not None and not args.rebuild:
        args.refuse("--source goes with --rebuild")
    attestation = verify(args.wheel, args.key, args.identity)
    if args.commit or args.identity:
        require_trusted_commit(attestation, args.commit, Path.cwd())
    if args.rebuild:
        from build_tools.shipping.reproduce.verify import rebuild_wheel

        with redirect_stdout(sys.stderr):  # Differences are part of the error here, and no result.
            rebuild_wheel(args.wheel, _project_here, args.source, Path("reports/reproduce").absolute())
    found = attestation.provenance
    facts = {
        "verified": f"{found.sha256}  {args.wheel.name}",
        "signer": attestation.signer,
        "builder": found.builder,
        "job": found.job,
        "commit": f"{attestation.commit or 'unknown'}{', with uncommitted changes' if found.dirty else ''}",
        "rebuilt": args.rebuild and "the same bytes",
    }
    print(*(printable(f"{name:<8} {fact}") for name, fact in facts.items() if fact), sep="\n")


def _project_here() -> Project:
    if not Path("pyproject.toml").is_file():
        raise UsageError("--rebuild needs the wheel's source. Run it at the root of a clone that has its commit.")
    return Project.load(Path.cwd())


def _commit(text: str) -> str:
    # Whoever writes a pull request can choose the first digits of its hash.
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", text := text.strip().lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole commit hash. `git rev-parse` prints all 40 digits")
    return text
