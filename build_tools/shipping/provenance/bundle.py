"""Sigstore's bundle: one DSSE envelope, with what is needed to check its signature."""

import base64
import json
from dataclasses import dataclass
from pathlib import Path

from securesystemslib.dsse import Envelope

from build_tools.shipping.provenance import BUNDLE_SUFFIX
from build_tools.support.errors import ToolError
from build_tools.support.files import read_text, to_json

MEDIA_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
PAYLOAD_TYPE = "application/vnd.in-toto+json"
MAX_BYTES = 4 << 20


@dataclass(frozen=True)
class Bundle:
    path: Path
    payload: bytes
    signature: bytes
    certificate: bytes | None  # in DER. One that was signed with a key has none.


def bundle_path(wheel: Path) -> Path:
    return wheel.with_name(wheel.name + BUNDLE_SUFFIX)


def render_bundle(envelope: Envelope, hint: str) -> str:
    material, signed = {"publicKey": {"hint": hint}}, envelope.to_dict()
    # The key's id is optional, and cosign passes over a signature whose id is not in its own format.
    signed["signatures"] = [{"sig": signature["sig"]} for signature in signed["signatures"]]
    return to_json({"mediaType": MEDIA_TYPE, "verificationMaterial": material, "dsseEnvelope": signed})


def read_bundle(wheel: Path) -> Bundle:
    if not (path := bundle_path(wheel)).is_file():
        raise ToolError(f"{path} is missing. Put the wheel's attestation there; its builder makes one with `attest`.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"the limit is {MAX_BYTES} bytes")
        document = json.loads(read_text(path))
        # cosign also reads an older format, and would check such fields in place of the ones that are read here.
        if others := sorted(document.keys() - {"mediaType", "verificationMaterial", "dsseEnvelope"}):
            raise ValueError(f"it also holds {others[0]}")
        envelope, certificate = document["dsseEnvelope"], document["verificationMaterial"].get("certificate")
        if (document["mediaType"], envelope["payloadType"]) != (MEDIA_TYPE, PAYLOAD_TYPE):
            raise ValueError(f"it holds {envelope['payloadType']} in {document['mediaType']}")
        (signature,) = envelope["signatures"]
        return Bundle(
            path,
            base64.b64decode(envelope["payload"], validate=True),
            base64.b64decode(signature["sig"], validate=True),
            base64.b64decode(certificate["rawBytes"], validate=True) if certificate else None,
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ToolError(f"{path} is not a Sigstore bundle of one attestation ({error!r}). Get it again.") from None
