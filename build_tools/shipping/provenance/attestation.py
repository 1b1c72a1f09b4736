"""Making a wheel's attestation, and checking one."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from build_tools.audit.declared import record_of
from build_tools.shipping.history import is_accepted
from build_tools.shipping.provenance import keyless, keys
from build_tools.shipping.provenance.bundle import bundle_path, read_bundle
from build_tools.shipping.provenance.statement import Attestation, check_statement, make_statement
from build_tools.support import buildkite
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import write_text


def attest(wheel: Path, key_file: Path | None) -> Path:
    """Sign that this machine built the wheel, and return the bundle. The builder is the agent, or else the key."""
    agent_id = os.environ.get("BUILDKITE_AGENT_ID") if buildkite.is_job() else None
    agent = agent_id and f"urn:buildkite:agent:{agent_id}"
    if key_file:
        key = keys.read_private_key(key_file)
        text = keys.sign(make_statement(wheel, agent or keys.key_name(key.public_key())), key)
    elif agent:
        text = keyless.sign(make_statement(wheel, agent), wheel)
    else:
        raise UsageError("only a Buildkite job can sign without a key. Name a P-256 private key with --key.")
    write_text(bundle_path(wheel), text)
    return bundle_path(wheel)


def verify(wheel: Path, key_files: Sequence[Path], identity: str | None) -> Attestation:
    """Check the signature, the signer and the hash. The signer must hold one of the keys, or else be `identity`."""
    if not wheel.is_file():
        raise UsageError(f"{wheel} is not a file. Give the path of a .whl file.")
    trusted = [keys.read_public_key(file) for file in key_files]
    try:
        bundle = read_bundle(wheel)
        signer = keys.signer_of(bundle, trusted) if identity is None else ""
        stated = check_statement(bundle.payload, wheel, signer)
    except UsageError as error:  # What cannot be read has failed the check.
        raise ToolError(error) from None
    if identity is None:
        return stated
    job, commit = keyless.signer_of(bundle, wheel, identity)
    # A job could write any commit into a statement. Only an extension's source comes from elsewhere than its own.
    if stated.commit != commit and not record_of(wheel).extension:
        raise ToolError(f"{bundle.path} names commit {stated.commit}, and its job ran on {commit}. Do not install it.")
    return replace(stated, signer=job, commit=commit)


def require_trusted_commit(attestation: Attestation, wanted: str | None, folder: Path) -> None:
    """It must be of `wanted` or, with none, of a commit that the repository around `folder` has accepted."""
    commit = attestation.commit
    if not commit or attestation.dirty:
        raise ToolError(
            "the signature holds, but the wheel was built from files that no commit has. Do not install it."
        )
    if wanted and commit != wanted:
        raise ToolError(f"the signature holds, but the wheel is of commit {commit}, not {wanted}. Do not install it.")
    if not (wanted or is_accepted(folder, commit)):
        raise ToolError(
            f"the signature holds, but commit {commit} may be a pull request's: no default branch or tag here has it.\n"
            "Run this in a clone, after `git fetch --tags`, or name the commit that you trust with --commit."
        )
