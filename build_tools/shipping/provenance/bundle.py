"""Sigstore's bundle: one DSSE envelope, with what is needed to check its signature."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from build_tools.support.errors import ToolError
from build_tools.support.files import to_json
from build_tools.support.typed import read_json

BUNDLE_SUFFIX = ".sigstore.json"
MEDIA_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
PAYLOAD_TYPE = "application/vnd.in-toto+json"
MAX_BYTES = 4 << 20


@dataclass(frozen=True)
class Bundle:
    path: Path
    payload: bytes
    signature: bytes
    certificate: bytes | None


class _Signature(Struct):
    sig: bytes


class _Envelope(Struct, rename="camel"):
    payload_type: Literal["application/vnd.in-toto+json"]
    payload: bytes
    signatures: tuple[_Signature]


class _Certificate(Struct, rename="camel"):
    raw_bytes: bytes


class _Material(Struct):
    certificate: _Certificate | None = None  # in DER. A bundle that was signed with a key has none.


# cosign also reads an older format, and would check its fields in place of these. So no other is allowed.
class _Stored(Struct, rename="camel", forbid_unknown_fields=True):
    media_type: Literal["application/vnd.dev.sigstore.bundle.v0.3+json"]
    verification_material: _Material
    dsse_envelope: _Envelope


def bundle_path(wheel: Path) -> Path:
    return wheel.with_name(wheel.name + BUNDLE_SUFFIX)


def render_bundle(signed: dict[str, Any], hint: str) -> str:
    """`signed` is a DSSE envelope."""
    material = {"publicKey": {"hint": hint}}
    # The key's id is optional, and cosign passes over a signature whose id is not in its own format.
    signed["signatures"] = [{"sig": signature["sig"]} for signature in signed["signatures"]]
    return to_json({"mediaType": MEDIA_TYPE, "verificationMaterial": material, "dsseEnvelope": signed})


def read_bundle(wheel: Path) -> Bundle:
    if not (path := bundle_path(wheel)).is_file():
        raise ToolError(f"{path} is missing. Put the wheel's attestation there; its builder makes one with `attest`.")
    cure = "It is not a Sigstore bundle of one attestation. Get it again."
    if path.stat().st_size > MAX_BYTES:
        raise ToolError(f"{path} is over {MAX_BYTES} bytes. {cure}")
    stored = read_json(path, _Stored, cure)
    envelope, certificate = stored.dsse_envelope, stored.verification_material.certificate
    return Bundle(path, envelope.payload, envelope.signatures[0].sig, certificate.raw_bytes if certificate else None)
