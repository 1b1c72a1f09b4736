"""Signing and checking with a P-256 key, in this process and with no network."""

import base64
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import CryptoSigner, Signature, SSlibKey  # type: ignore[attr-defined]

from build_tools.shipping.provenance.bundle import PAYLOAD_TYPE, Bundle, render_bundle
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import read_text

PASSWORD_VARIABLE = "ENGINE_SIGNING_PASSWORD"

_MAKE_ONE = "Make one with `openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out key.pem`."


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    if not isinstance(key := _read_key(path), ec.EllipticCurvePrivateKey):
        raise UsageError(f"{path} is a public key, which cannot sign. Name its private key.")
    return key


def read_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    """A private key stands for its public half."""
    key = _read_key(path)
    return key.public_key() if isinstance(key, ec.EllipticCurvePrivateKey) else key


def key_name(key: ec.EllipticCurvePublicKey) -> str:
    return f"urn:pinion:key:sha256:{_fingerprint(key).hex()}"


def sign(statement: bytes, key: ec.EllipticCurvePrivateKey) -> str:
    """The bundle's text."""
    envelope = Envelope(statement, PAYLOAD_TYPE, {})
    envelope.sign(CryptoSigner(key))
    return render_bundle(envelope.to_dict(), base64.b64encode(_fingerprint(key.public_key())).decode())


def signer_of(bundle: Bundle, keys: Sequence[ec.EllipticCurvePublicKey]) -> str:
    """The name of the key that signed it."""
    for key in keys:
        public = SSlibKey.from_crypto(key)
        # A bundle's own key id is only a hint, which nothing signs.
        envelope = Envelope(bundle.payload, PAYLOAD_TYPE, {"": Signature(public.keyid, bundle.signature.hex())})
        try:
            envelope.verify([public], threshold=1)
        except VerificationError:
            continue
        return key_name(key)
    if bundle.certificate:
        raise ToolError(f"{bundle.path} was signed without a key. Check it with --identity.")
    raise ToolError(
        f"{bundle.path} was not signed by {' or '.join(map(key_name, keys))}, or was changed since.\n"
        "Check that --key is the builder's. If it is, do not install the wheel."
    )


def _fingerprint(key: ec.EllipticCurvePublicKey) -> bytes:
    encoded = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(encoded).digest()


def _read_key(path: Path) -> ec.EllipticCurvePrivateKey | ec.EllipticCurvePublicKey:
    try:
        pem = read_text(path).encode()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Name a key's PEM file.") from None
    password = os.environb.get(PASSWORD_VARIABLE.encode()) if b"ENCRYPTED" in pem else None
    try:
        is_private = b"PRIVATE KEY" in pem
        key = (
            serialization.load_pem_private_key(pem, password) if is_private else serialization.load_pem_public_key(pem)
        )
    except (ValueError, TypeError, UnsupportedAlgorithm):
        if b"ENCRYPTED" in pem and b"SIGSTORE" not in pem:
            raise UsageError(f"{path} is encrypted. Set {PASSWORD_VARIABLE} to its password.") from None
        raise UsageError(f"{path} is not a key in the PEM format of OpenSSL. {_MAKE_ONE}") from None
    if not (isinstance(key, ec.EllipticCurvePrivateKey | ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1"):
        raise UsageError(f"{path} is not a P-256 key. {_MAKE_ONE}")
    return key
