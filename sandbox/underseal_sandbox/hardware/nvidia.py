"""A simulated NVIDIA: GPUs that sign SPDM exchanges, and the service that judges them."""

import json
import struct
import uuid
from base64 import b64encode
from hashlib import sha384
from typing import Any

import msgspec
from cryptography.hazmat.primitives.asymmetric import ec

from underseal_core.attestation import gpu_report
from underseal_core.errors import Error
from underseal_core.schema import digest
from underseal_sandbox.hardware.authority import DAY, HOUR, Identity, derive_key, sign

TOKEN_LIFETIME = HOUR

_ISSUER = "https://nras.attestation.nvidia.com"
_FIRMWARE = sha384(b"simulated GPU firmware").digest()
_FIRMWARE_AT = gpu_report.REQUEST_SIZE + 15


class SimulatedNvidia:
    def __init__(self, seed: bytes) -> None:
        self._seed = seed
        self.root = self._identity("Attestation Service CA", None, ca=True)
        self.intermediate = self._identity("Attestation Service Intermediate", self.root, ca=True)
        self.device_root = self._identity("Device Identity CA", None, ca=True)

    def gpu_document(self, nonce: bytes, count: int, good: bool) -> bytes:
        firmware = _FIRMWARE if good else sha384(b"other firmware").digest()
        request = b"\x11" + gpu_report.GET_MEASUREMENTS + nonce + b"\0"
        # A MEASUREMENTS response with one block, the GPU's own nonce and no opaque data.
        block = struct.pack("<BBHBH48s", 1, 1, 51, 1, 48, firmware)
        response = b"\x11\x60\0\0\x01" + len(block).to_bytes(3, "little") + block + bytes(34)
        gpus = (self._identity(f"GPU {n}", self.device_root) for n in range(count))
        exchange = request + response
        reports = [
            gpu_report.GpuReport(gpu.chain, exchange + sign(gpu.key, exchange)) for gpu in gpus
        ]
        return msgspec.json.encode(gpu_report.GpuDocument(nonce.hex(), "HOPPER", reports))

    def attest(self, gpu_document: bytes, now: int, lifetime: int, version: str) -> bytes:
        """Answers as NRAS does: it signs a negative verdict too, and echoes the submitted nonce."""
        document = gpu_report.parse(gpu_document)
        gpus = [self.judge(each, document.nonce, now, version) for each in document.evidence_list]
        overall = {
            "x-nvidia-ver": version,
            "x-nvidia-overall-att-result": all(gpu.get("measres") == "success" for gpu in gpus),
            "eat_nonce": document.nonce,
        }
        return self.response(overall, gpus, now, lifetime)

    def judge(
        self, report: gpu_report.GpuReport, nonce: str, now: int, version: str
    ) -> dict[str, Any]:
        """The claims about one GPU."""
        try:
            certificate = gpu_report.verify(report, now, digest(self.device_root.der))
            if report.nonce.hex() != nonce.lower():
                return {"x-nvidia-error-details": {"code": 4010, "message": "NONCE_NOT_MATCHING"}}
        except Error:
            return {"x-nvidia-error-details": {"code": 4005, "message": "INVALID_EVIDENCE"}}
        claims: dict[str, Any] = {
            "eat_nonce": nonce,
            "hwmodel": "simulated GPU",
            "ueid": str(certificate.parsed.serial_number),
            "measres": "success" if report.evidence.startswith(_FIRMWARE, _FIRMWARE_AT) else "fail",
            "secboot": True,
            "dbgstat": "disabled",
            "x-nvidia-gpu-attestation-report-nonce-match": True,
        }
        for part in ("attestation-report", "driver-rim", "vbios-rim"):
            claims[f"x-nvidia-gpu-{part}-signature-verified"] = True
            if version == "2.0":
                what = "cert" if part.endswith("rim") else "cert-chain"
                claims[f"x-nvidia-gpu-{part}-{what}-validated"] = True
            else:
                claims[f"x-nvidia-gpu-{part}-cert-chain"] = {
                    "x-nvidia-cert-status": "valid",
                    "x-nvidia-cert-ocsp-status": "good",
                }
        return claims

    def response(
        self, overall: dict[str, Any], gpus: list[dict[str, Any]], now: int, lifetime: int
    ) -> bytes:
        """Signs these claims, whatever they say."""
        import jwt
        from jwt.algorithms import ECAlgorithm

        kid, signer = self.signer(now // DAY)
        assert isinstance(signer.key, ec.EllipticCurvePrivateKey)
        key = jwt.PyJWK(ECAlgorithm.to_jwk(signer.key, as_dict=True), "ES384")

        def token(claims: dict[str, Any]) -> str:
            common = {"iss": _ISSUER, "iat": now, "nbf": now, "exp": now + lifetime}
            claims = {**common, "jti": str(uuid.uuid4()), **claims}
            return jwt.encode(claims, key, "ES384", {"kid": kid, "typ": None})

        tokens = {f"GPU-{n}": token(claims) for n, claims in enumerate(gpus)}
        submods = {name: ["DIGEST", ["SHA-256", digest(t.encode())]] for name, t in tokens.items()}
        overall = {"sub": "NVIDIA-PLATFORM-ATTESTATION", "submods": submods, **overall}
        return json.dumps([["JWT", token(overall)], tokens]).encode()

    def jwks(self, now: int) -> bytes:
        from jwt.algorithms import ECAlgorithm

        keys = []
        for day in (-1, 0, 1):
            kid, signer = self.signer(now // DAY + day)
            chain = [b64encode(each.der).decode() for each in (signer, self.intermediate)]
            assert isinstance(signer.key, ec.EllipticCurvePrivateKey)
            jwk = ECAlgorithm.to_jwk(signer.key.public_key(), as_dict=True)
            keys.append({**jwk, "kid": kid, "x5c": chain})
        return json.dumps({"keys": keys}).encode()

    def signer(self, day: int) -> tuple[str, Identity]:
        """Returns a day's key. NRAS has a new one each day, whose certificate lasts about two."""
        validity = (day * DAY - HOUR, (day + 2) * DAY)
        signer = self._identity(f"Attestation Service {day}", self.intermediate, validity=validity)
        return f"simulated-{day}", signer

    def _identity(self, name: str, issuer: Identity | None, **options: Any) -> Identity:
        key = derive_key(self._seed, f"nvidia {name}", ec.SECP384R1())
        return Identity(f"Simulated {name}", key, issuer, **options)
