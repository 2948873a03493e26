"""A simulated Intel: TDX quotes and the collateral that judges them."""

import json
import struct
from dataclasses import astuple
from hashlib import sha256
from typing import Any

from cryptography import x509
from cryptography.hazmat import asn1
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from underseal_core.attestation.machine import TdxMeasurements
from underseal_core.dates import rfc3339
from underseal_sandbox.hardware.authority import DAY, HOUR, Identity, derive_key, sign

FMSPC = "51a1a7ed0000"
COLLATERAL_LIFETIME = 30 * DAY
SEPT_VE_DISABLE = 1 << 28
DEBUG = 1

_SGX_OID = "1.2.840.113741.1.13.1"
_QE_VENDOR = bytes.fromhex("939a7233f79c4ca9940a0db3957f0607")
_QE_SIGNER = sha256(b"simulated quoting enclave").digest()
_TEE_TCB_SVN = bytes([13, 1, 4]).ljust(16, b"\0")  # The module's SVN, then its major version.
_OUTDATED_MODULE = bytes([12]) + _TEE_TCB_SVN[1:]
_PCE_SVN = 13
_QE_SVN = 4
_CURRENT_SVN, _OUTDATED_SVN = 5, 3


class SimulatedIntel:
    def __init__(self, seed: bytes) -> None:
        self._seed = seed
        self.root = Identity("Simulated SGX Root CA", self._key("root"), ca=True)
        # Verifiers tell the two kinds of PCK CA apart by name.
        self.platform_ca = Identity(
            "Simulated SGX PCK Platform CA", self._key("platform"), self.root, ca=True
        )
        self.signer = Identity("Simulated SGX TCB Signing", self._key("signer"), self.root)

    def pck(self, ppid: bytes, *, outdated: bool = False) -> Identity:
        """The key of one chip. Its certificate states the chip's id and patch level."""
        svn = _OUTDATED_SVN if outdated else _CURRENT_SVN
        tcb = [asn1.encode_der(value) for value in (*[svn] * 16, _PCE_SVN, bytes([svn] * 16))]
        fields = [
            asn1.encode_der(ppid),
            _numbered(f"{_SGX_OID}.2", tcb),
            asn1.encode_der(bytes(2)),  # The PCE id.
            asn1.encode_der(bytes.fromhex(FMSPC)),
            b"\x0a\x01\x00",  # The SGX type, an ENUMERATED.
        ]
        return Identity(
            "Simulated SGX PCK Certificate",
            self._key(f"pck {ppid.hex()}"),
            self.platform_ca,
            extensions={_SGX_OID: _numbered(_SGX_OID, fields)},
        )

    def quote(
        self,
        pck: Identity,
        measurements: TdxMeasurements,
        report_data: bytes,
        *,
        attributes: int = SEPT_VE_DISABLE,
        version: int = 4,
        qe_vendor: bytes = _QE_VENDOR,
        module_signer: bytes = bytes(48),
        patched_since_launch: bool = False,
    ) -> bytes:
        mrtd, *rtmrs = map(bytes.fromhex, astuple(measurements))
        at_launch = _OUTDATED_MODULE if patched_since_launch else _TEE_TCB_SVN
        body = struct.pack("<16s48x48s8xQ8x48s144x", at_launch, module_signer, attributes, mrtd)
        body += b"".join(rtmrs) + report_data
        if version == 5:
            body += _TEE_TCB_SVN + bytes(48)
            body = struct.pack("<HI", 3, len(body)) + body
        signed = struct.pack("<HHI4x16s20x", version, 2, 0x81, qe_vendor) + body

        # The chip's key signs a report of the quoting enclave, whose own key signs the quote.
        key = self._key("attestation")
        point = key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)[1:]
        auth_data = bytes(range(32))
        binding = sha256(point + auth_data).digest()
        qe = struct.pack("<48xB79x32s96xHH60x64s", 0x15, _QE_SIGNER, 2, _QE_SVN, binding)
        qe += sign(pck.key, qe) + struct.pack("<H", len(auth_data)) + auth_data
        signature = sign(key, signed) + point + _typed(6, qe + _typed(5, pck.chain + b"\0"))
        return signed + struct.pack("<I", len(signature)) + signature

    def collateral(
        self, now: int, lifetime: int = COLLATERAL_LIFETIME, revoked: bytes | None = None
    ) -> dict[str, str]:
        """Makes collateral in dcap-qvl's form. `revoked` is a chip's PPID, to put on the CRL."""
        dates = {
            "issueDate": rfc3339(now - HOUR),
            "nextUpdate": rfc3339(now + lifetime),
            "tcbEvaluationDataNumber": 19,
        }
        tcb_info, qe_identity = _tcb_info(dates), _qe_identity(dates)
        serials = [self.pck(revoked).serial] if revoked else []
        return {
            "pck_crl_issuer_chain": self.platform_ca.chain.decode(),
            "root_ca_crl": self.root.crl(now, lifetime).hex(),
            "pck_crl": self.platform_ca.crl(now, lifetime, serials).hex(),
            "tcb_info_issuer_chain": self.signer.chain.decode(),
            "tcb_info": tcb_info,
            "tcb_info_signature": sign(self.signer.key, tcb_info.encode()).hex(),
            "qe_identity_issuer_chain": self.signer.chain.decode(),
            "qe_identity": qe_identity,
            "qe_identity_signature": sign(self.signer.key, qe_identity.encode()).hex(),
        }

    def _key(self, label: str) -> ec.EllipticCurvePrivateKey:
        return derive_key(self._seed, f"intel {label}", ec.SECP256R1())


def _tcb_info(dates: dict[str, Any]) -> str:
    def platform(svn: int) -> dict[str, Any]:
        return {
            "sgxtcbcomponents": [{"svn": svn}] * 16,
            "pcesvn": _PCE_SVN,
            "tdxtcbcomponents": [{"svn": each} for each in _TEE_TCB_SVN],
        }

    module = {"mrsigner": "0" * 96, "attributes": "0" * 16, "attributesMask": "F" * 16}
    module_levels = [
        _level({"isvsvn": _TEE_TCB_SVN[0]}),
        _level({"isvsvn": _OUTDATED_MODULE[0]}, "OutOfDate"),
    ]
    return _compact(
        id="TDX",
        version=3,
        **dates,
        fmspc=FMSPC,
        pceId="0000",
        tcbType=0,
        tdxModule=module,
        tdxModuleIdentities=[{"id": "TDX_01", **module, "tcbLevels": module_levels}],
        tcbLevels=[_level(platform(_CURRENT_SVN)), _level(platform(_OUTDATED_SVN), "OutOfDate")],
    )


def _qe_identity(dates: dict[str, Any]) -> str:
    return _compact(
        id="TD_QE",
        version=2,
        **dates,
        miscselect="00000000",
        miscselectMask="FFFFFFFF",
        attributes="11" + "0" * 30,
        attributesMask="FB" + "F" * 14 + "0" * 16,
        mrsigner=_QE_SIGNER.hex(),
        isvprodid=2,
        tcbLevels=[_level({"isvsvn": _QE_SVN})],
    )


def _level(tcb: dict[str, Any], status: str = "UpToDate") -> dict[str, Any]:
    return {"tcb": tcb, "tcbDate": "2025-01-01T00:00:00Z", "tcbStatus": status}


def _compact(**fields: object) -> str:
    return json.dumps(fields, separators=(",", ":"))


def _typed(kind: int, data: bytes) -> bytes:
    return struct.pack("<HI", kind, len(data)) + data


@asn1.sequence
class _Field:
    oid: x509.ObjectIdentifier
    value: asn1.TLV


def _numbered(oid: str, values: list[bytes]) -> bytes:
    """A SEQUENCE of DER values, each paired with the next OID below `oid`."""
    body = b"".join(
        asn1.encode_der(
            _Field(oid=x509.ObjectIdentifier(f"{oid}.{n}"), value=asn1.decode_der(asn1.TLV, value))
        )
        for n, value in enumerate(values, 1)
    )
    return b"\x30" + asn1.encode_der(body)[1:]  # An OCTET STRING, retagged.
