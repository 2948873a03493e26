"""A simulated AMD: SEV-SNP reports and their certificates."""

import struct

from cryptography.hazmat import asn1
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from underseal_core.attestation import snp
from underseal_core.attestation.machine import SnpMeasurements
from underseal_core.attestation.snp_report import SIGNED, SIZE, TCB_LAYOUT, Product
from underseal_core.attestation.types import SnpTcb
from underseal_sandbox.hardware.authority import DAY, Identity, derive_key, sign

CRL_LIFETIME = 7 * DAY
CURRENT = SnpTcb(boot_loader=10, tee=1, snp=23, microcode=84)
OUTDATED = SnpTcb(boot_loader=10, tee=1, snp=22, microcode=84)
GUEST_POLICY = 0x30000

_FAMILY_AND_MODEL = {"Milan": b"\x19\x01", "Genoa": b"\x19\x11", "Turin": b"\x1a\x02"}


class SimulatedAmd:
    def __init__(
        self, seed: bytes, product: Product, ark: rsa.RSAPrivateKey, ask: rsa.RSAPrivateKey
    ) -> None:
        self._seed = seed
        self.product = product
        self.ark = Identity(f"ARK-{product}", ark, ca=True)
        self.ask = Identity(f"SEV-{product}", ask, self.ark, ca=True)

    def vcek(self, chip_id: bytes, tcb: SnpTcb) -> Identity:
        levels = {name: getattr(tcb, name) for name in TCB_LAYOUT[self.product]}
        extensions = {
            snp.PRODUCT_OID: asn1.encode_der(asn1.IA5String(self.product)),
            **{snp.TCB_OIDS[name]: asn1.encode_der(level) for name, level in levels.items()},
            snp.CHIP_ID_OID: chip_id,
        }
        key = derive_key(self._seed, f"amd {chip_id.hex()} {levels}", ec.SECP384R1())
        return Identity("SEV-VCEK", key, self.ask, extensions=extensions)

    def crl(self, now: int, lifetime: int = CRL_LIFETIME, *, revoked: bool = False) -> bytes:
        return self.ark.crl(now, lifetime, [self.ask.serial] if revoked else [])

    def body(
        self,
        chip_id: bytes,
        tcb: SnpTcb,
        measurements: SnpMeasurements,
        report_data: bytes,
        guest_policy: int = GUEST_POLICY,
    ) -> bytes:
        """The signed part of a report."""
        tcb_version = bytearray(8)
        for name, at in TCB_LAYOUT[self.product].items():
            tcb_version[at] = getattr(tcb, name)
        fields = {
            0x000: struct.pack("<I4xQ", 5 if self.product == "Turin" else 3, guest_policy),
            0x010: measurements.family_id[:16],
            0x020: measurements.image_id[:16],
            0x030: struct.pack("<II", 1, 1),  # The VMPL and the signature algorithm.
            0x050: report_data,
            0x090: bytes.fromhex(measurements.launch_digest),
            0x140: measurements.report_id,
            0x188: _FAMILY_AND_MODEL[self.product],
            0x1A0: chip_id,
            # The current, reported, committed and launch patch levels.
            **dict.fromkeys((0x038, 0x180, 0x1E0, 0x1F0), bytes(tcb_version)),
        }
        body = bytearray(SIGNED)
        for at, value in fields.items():
            body[at : at + len(value)] = value
        return bytes(body)


def signed_report(vcek: Identity, body: bytes) -> bytes:
    signature = sign(vcek.key, body)
    r, s = signature[:48], signature[48:]
    return (body + struct.pack("72s72s", r[::-1], s[::-1])).ljust(SIZE, b"\0")
