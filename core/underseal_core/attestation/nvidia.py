"""The verdict of NVIDIA's attestation service (NRAS) on one GPU or many, checked offline."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeVar

import jwt
import msgspec
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm
from jwt.utils import base64url_decode

from underseal_core import dates
from underseal_core.attestation import pki
from underseal_core.attestation.gpu_report import MAX_GPUS, evidence_nonce
from underseal_core.attestation.types import GpuToken, SimulatedRoots
from underseal_core.attestation.untrusted import excerpt, failing_as, parsing, read_json
from underseal_core.errors import VerificationError
from underseal_core.schema import Time, digest

__all__ = ["Gpus", "claimed_nonce", "evidence_nonce", "signed_payload", "token_from", "verify"]

T = TypeVar("T")

ISSUER = "https://nras.attestation.nvidia.com"
SUBJECT = "NVIDIA-PLATFORM-ATTESTATION"
# The public key of "NVIDIA Attestation Service CA 001", a point on P-384.
ROOT_KEY = bytes.fromhex(
    "0490cf59e1e396121e06d242d67df71d18fa2fa5e0790aeec100e3c666696dc1a08e329dd4abd81efe3bcd332690ee"
    "079ebb4ea6c9658912901a5857486e2babf8a09dcaf23086fa3ea64c40705bf3715090a8fb7cd04183ef76bf4757d6"
    "b4dfd9"
)
# A token is valid from the second it is made, which a client's slow clock has not yet reached.
CLOCK_SKEW = 60

_COMMON: dict[str, Any] = {
    "measres": "success",
    "secboot": True,
    "dbgstat": "disabled",
    "x-nvidia-gpu-attestation-report-nonce-match": True,
    "x-nvidia-gpu-attestation-report-signature-verified": True,
    "x-nvidia-gpu-driver-rim-signature-verified": True,
    "x-nvidia-gpu-vbios-rim-signature-verified": True,
}
_GOOD_CHAIN = {"x-nvidia-cert-status": "valid", "x-nvidia-cert-ocsp-status": "good"}
# What each GPU's token must claim, by the version of the claims.
REQUIRED: dict[str, dict[str, Any]] = {
    "2.0": {
        **_COMMON,
        "x-nvidia-gpu-attestation-report-cert-chain-validated": True,
        "x-nvidia-gpu-driver-rim-cert-validated": True,
        "x-nvidia-gpu-vbios-rim-cert-validated": True,
    },
    "3.0": {
        **_COMMON,
        "x-nvidia-gpu-attestation-report-cert-chain": _GOOD_CHAIN,
        "x-nvidia-gpu-driver-rim-cert-chain": _GOOD_CHAIN,
        "x-nvidia-gpu-vbios-rim-cert-chain": _GOOD_CHAIN,
    },
}


@dataclass(frozen=True, slots=True)
class Gpus:
    count: int
    summary: str
    expires: int


class _Response(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    overall: tuple[Literal["JWT"], str]
    gpus: Annotated[dict[str, str], msgspec.Meta(max_length=MAX_GPUS)]


class _Overall(msgspec.Struct):
    iss: str
    sub: str
    nbf: Time
    exp: Time
    eat_nonce: str
    version: str = msgspec.field(name="x-nvidia-ver")
    passed: bool = msgspec.field(name="x-nvidia-overall-att-result")
    submods: dict[str, tuple[Literal["DIGEST"], tuple[Literal["SHA-256"], str]]]


class _Header(msgspec.Struct):
    kid: str


class _Jwk(msgspec.Struct):
    kid: str = ""
    x5c: tuple[bytes, ...] = ()


class _Jwks(msgspec.Struct):
    keys: list[_Jwk]


def token_from(response: bytes, jwks: bytes) -> GpuToken:
    """Joins an answer of NRAS with the certificates of the key that signed it."""
    kid = _kid(_parse(response))
    for key in read_json(jwks, _Jwks, "NVIDIA's key set").keys:
        if key.kid == kid:
            return GpuToken(response, {kid: key.x5c})
    raise _refused(f"NVIDIA's key set has no key {excerpt(kid)}, which signed the token")


def signed_payload(token: str, signer: pki.Certificate) -> bytes:
    """Returns a JWS's payload if this certificate's key signed it. Raises what PyJWT raises."""
    if not isinstance(key := signer.key, ec.EllipticCurvePublicKey):
        raise jwt.InvalidKeyError("the key is not on an elliptic curve")
    # A JWK is the one form of key that PyJWT takes both before 2.16 and from 3 on.
    jwk = jwt.PyJWK(ECAlgorithm.to_jwk(key, as_dict=True), "ES384")
    payload: bytes = jwt.PyJWS().decode(token, jwk, algorithms=["ES384"])
    return payload


def claimed_nonce(response: bytes) -> bytes:
    """Returns the nonce that an answer names, unverified."""
    with parsing("the token's nonce"):
        return bytes.fromhex(_part(_parse(response).overall[1], 1, _Overall).eat_nonce)


def verify(token: GpuToken, nonce: bytes, roots: SimulatedRoots | None, now: int) -> Gpus:
    response = _parse(token.response)

    # 1. The signing key chains to the root. It is taken from the certificate, never from a JWK.
    chain = token.chains.get(_kid(response), ())
    if len(chain) < 2:
        raise _refused("the token comes without the certificates of its key")
    leaf = pki.load(chain[0], "the token's certificate")
    intermediate = pki.load(chain[1], "NVIDIA's intermediate certificate")
    _require_under_root(intermediate, roots)
    expires = pki.verify_chain([leaf, intermediate], "gpu", now)

    # 2. That key signed the overall token, which is current and answers this nonce.
    with failing_as(lambda reason: _refused(f"the token's signature does not hold: '{reason}'")):
        payload = signed_payload(response.overall[1], leaf)
    overall = read_json(payload, _Overall, "NVIDIA's token")
    if (overall.iss, overall.sub) != (ISSUER, SUBJECT):
        raise _refused("the token is not a platform verdict of NVIDIA's attestation service")
    dates.require_current("NVIDIA's token", overall.nbf - CLOCK_SKEW, overall.exp, "gpu", now)
    if len(nonce) != 32 or overall.eat_nonce.lower() != nonce.hex():
        raise _refused("NVIDIA's token answers another nonce than this machine's")

    # 3. It holds the hash of each GPU's token, so their own signatures add nothing.
    hashes = {name: digest(each.encode()) for name, each in response.gpus.items()}
    if not hashes or hashes != {name: each[1][1] for name, each in overall.submods.items()}:
        raise _refused("the tokens of the GPUs are not those that NVIDIA's overall token lists")
    gpus = {name: _part(each, 1, dict[str, Any]) for name, each in response.gpus.items()}

    # 4. The verdict is positive, for every GPU and overall.
    if overall.version not in REQUIRED:
        raise _refused(f"the token has claims of the unknown version {excerpt(overall.version)}")
    for name, claims in gpus.items():
        _require_claims(claims, REQUIRED[overall.version] | {"eat_nonce": overall.eat_nonce}, name)
    if not overall.passed:
        raise _refused("NVIDIA's overall verdict is negative")

    models = Counter(excerpt(claims.get("hwmodel", "GPU")) for claims in gpus.values())
    found = ", ".join(f"{count} x {model}" for model, count in models.items())
    signer = "a simulated root" if roots else "NVIDIA's root"
    summary = f"{found} attested under {signer}, known firmware, secure boot on, debug off"
    return Gpus(len(gpus), summary, min(expires, overall.exp))


def _require_claims(claims: dict[str, Any], required: dict[str, Any], gpu: str) -> None:
    error = claims.get("x-nvidia-error-details")
    if isinstance(error, dict):
        cause = f"{gpu}: error {error.get('code')}, {error.get('message')}"
        raise _refused(f"NVIDIA's verdict is negative on {excerpt(cause)}")
    for name, wanted in required.items():
        found = claims.get(name)
        if isinstance(wanted, dict) and isinstance(found, dict):
            _require_claims(found, wanted, gpu)
        elif type(found) is not type(wanted) or found != wanted:
            cause = f"{gpu}: {name} is {found}"
            raise _refused(f"NVIDIA's verdict is negative on {excerpt(cause)}")


@lru_cache(maxsize=16)
def _require_under_root(intermediate: pki.Certificate, roots: SimulatedRoots | None) -> None:
    if roots is None:
        root: Any = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP384R1(), ROOT_KEY)
    else:
        root = pki.load(roots.nvidia, "the simulated NVIDIA root").key
    trusted = "the simulated root" if roots else "NVIDIA's root"
    with failing_as(lambda _: _refused(f"the token's certificates do not end at {trusted}")):
        parsed = intermediate.parsed
        root.verify(
            parsed.signature, parsed.tbs_certificate_bytes, parsed.signature_algorithm_parameters
        )


def _parse(response: bytes) -> _Response:
    return read_json(response, _Response, "the answer of NRAS")


def _kid(response: _Response) -> str:
    return _part(response.overall[1], 0, _Header).kid


def _part(token: str, index: int, kind: type[T]) -> T:
    """The header (0) or the claims (1) of a compact JWT, unverified."""
    with parsing("NVIDIA's token"):
        return read_json(base64url_decode(token.split(".")[index]), kind, "NVIDIA's token")


def _refused(detail: str) -> VerificationError:
    return VerificationError("gpu", detail)
