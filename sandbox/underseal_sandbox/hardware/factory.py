"""The three simulated vendors together, with key material that processes can share."""

import json
import secrets
from functools import cached_property
from typing import Literal, Self

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from underseal_core.attestation import pki, quote, snp_report
from underseal_core.attestation.snp_report import Product
from underseal_core.attestation.types import Policy, Quote, SimulatedRoots, SnpQuote, TdxQuote
from underseal_core.attestation.untrusted import parsing
from underseal_core.schema import Record, from_json, to_json
from underseal_sandbox.hardware import images
from underseal_sandbox.hardware.amd import CRL_LIFETIME, CURRENT, SimulatedAmd
from underseal_sandbox.hardware.authority import derive
from underseal_sandbox.hardware.intel import COLLATERAL_LIFETIME, SimulatedIntel
from underseal_sandbox.hardware.nvidia import TOKEN_LIFETIME, SimulatedNvidia


class _Secrets(Record):
    version: Literal[1]
    seed: bytes  # Of every elliptic-curve key.
    product: Product
    ark: bytes  # PKCS #8, as is the ASK.
    ask: bytes


class Factory:
    image = staticmethod(images.image)

    def __init__(self, saved: _Secrets) -> None:
        self._secrets = saved

    @classmethod
    def generate(cls, product: Product = "Genoa") -> Self:
        return cls(_Secrets(1, secrets.token_bytes(32), product, _new_rsa(), _new_rsa()))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(from_json(data, _Secrets, "the simulated hardware's key file"))

    def to_bytes(self) -> bytes:
        return to_json(self._secrets)

    @cached_property
    def intel(self) -> SimulatedIntel:
        return SimulatedIntel(self._secrets.seed)

    @cached_property
    def amd(self) -> SimulatedAmd:
        saved = self._secrets
        return SimulatedAmd(saved.seed, saved.product, _load_rsa(saved.ark), _load_rsa(saved.ask))

    @cached_property
    def nvidia(self) -> SimulatedNvidia:
        return SimulatedNvidia(self._secrets.seed)

    @cached_property
    def roots(self) -> SimulatedRoots:
        ark = pki.load(self.amd.ark.der, "the simulated ARK")
        return SimulatedRoots(self.intel.root.der, ark.key_sha256, self.nvidia.root.der)

    @property
    def policy(self) -> Policy:
        return Policy(snp_floor={self._secrets.product: CURRENT})

    def chip_id(self, platform: images.Cpu, chip: str) -> bytes:
        size = 16 if platform == "tdx" else 8 if self._secrets.product == "Turin" else 64
        return derive(self._secrets.seed, f"chip {platform} {chip}")[:size]

    def staple(
        self, raw_quote: bytes, now: int, *, revoked: bool = False, lifetime: int | None = None
    ) -> Quote:
        """Adds what the vendor would serve at `now`, which expires at `now + lifetime`."""
        report = quote.parse(raw_quote)
        if isinstance(report, snp_report.UnverifiedReport):
            tcb = snp_report.decode_tcb(report.reported_tcb, self.amd.product)
            vcek = self.amd.vcek(report.chip_id_on(self.amd.product), tcb)
            lifetime = CRL_LIFETIME if lifetime is None else lifetime
            crl = self.amd.crl(now, lifetime, revoked=revoked)
            return SnpQuote(raw_quote, vcek.der, self.amd.ask.der, self.amd.ark.der, crl)
        ppid = bytes.fromhex(report.hardware_id) if revoked else None
        lifetime = COLLATERAL_LIFETIME if lifetime is None else lifetime
        return TdxQuote(raw_quote, json.dumps(self.intel.collateral(now, lifetime, ppid)))

    def gpu_document(self, nonce: bytes, *, count: int = 1, good: bool = True) -> bytes:
        """Makes what `/gpu` serves. GPUs that are not `good` are genuine, with unknown firmware."""
        return self.nvidia.gpu_document(nonce, count, good)

    def nras(self, gpu_document: bytes, now: int, *, claims_version: str = "3.0") -> bytes:
        return self.nvidia.attest(gpu_document, now, TOKEN_LIFETIME, claims_version)

    def jwks(self, now: int) -> bytes:
        return self.nvidia.jwks(now)


def _new_rsa() -> bytes:
    # AMD's keys have 4,096 bits, which take seconds to make. Verifiers pin a key, not a size.
    return rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _load_rsa(der: bytes) -> rsa.RSAPrivateKey:
    with parsing("the simulated hardware's key file"):
        # We made the key, and testing its primes again would slow every party's start.
        key = serialization.load_der_private_key(der, None, unsafe_skip_rsa_key_validation=True)
        assert isinstance(key, rsa.RSAPrivateKey)
        return key
