"""Signing and checking as a Buildkite job, through the pinned cosign and Sigstore's services."""

import tempfile
from pathlib import Path

from cryptography import x509

from build_tools.descriptions.locks import Locks
from build_tools.fetch.store import Store
from build_tools.fetch.unpacked import conda_tool
from build_tools.shipping.provenance.bundle import Bundle
from build_tools.shipping.provenance.statement import PREDICATE_TYPE
from build_tools.support.errors import ToolError
from build_tools.support.files import read_text
from build_tools.support.process import run

ISSUER = "https://agent.buildkite.com"

# What Sigstore copies from the job's token into its certificate.
_COMMIT = x509.ObjectIdentifier("1.3.6.1.4.1.57264.1.13")
_JOB = x509.ObjectIdentifier("1.3.6.1.4.1.57264.1.21")


def sign(statement: bytes, wheel: Path) -> str:
    """The bundle's text. The statement's hash and the pipeline's name go into Sigstore's public log."""
    with tempfile.TemporaryDirectory(prefix="pinion-") as folder:
        payload, bundle = Path(folder, "statement.json"), Path(folder, "bundle.json")
        payload.write_bytes(statement)
        options = ["--oidc-provider=buildkite-agent", f"--statement={payload}", f"--type={PREDICATE_TYPE}"]
        _cosign(
            ["attest-blob", "--yes", *options, f"--bundle={bundle}", wheel],
            cure="Keyless signing needs Sigstore's services. Where they cannot be reached, sign with a key.",
        )
        return read_text(bundle)


def signer_of(bundle: Bundle, wheel: Path, identity: str) -> tuple[str, str | None]:
    """The job that signed it, which must be one of the pipeline `identity`, and the commit that Buildkite gave it."""
    if bundle.certificate is None:
        raise ToolError(f"{bundle.path} was signed with a key, and not by {identity}. Check it with --key.")
    options = [f"--certificate-identity={identity}", f"--certificate-oidc-issuer={ISSUER}", f"--type={PREDICATE_TYPE}"]
    _cosign(
        ["verify-blob-attestation", *options, f"--bundle={bundle.path}", wheel],
        cure="Check the identity, and that Sigstore can be reached. If both are right, do not install the wheel.",
    )
    certificate = x509.load_der_x509_certificate(bundle.certificate)
    return _claim(certificate, _JOB) or identity, _claim(certificate, _COMMIT)


def _claim(certificate: x509.Certificate, oid: x509.ObjectIdentifier) -> str | None:
    for extension in certificate.extensions:
        if extension.oid == oid:
            encoded: bytes = extension.value.public_bytes()  # DER: a tag, a length of one or more bytes, the text
            return encoded[2 + (encoded[1] & 0x7F if encoded[1] & 0x80 else 0) :].decode()
    return None


def _cosign(arguments: list[str | Path], cure: str) -> None:
    run([conda_tool(Store(), Locks.own(), "cosign"), *arguments], cure=cure)
