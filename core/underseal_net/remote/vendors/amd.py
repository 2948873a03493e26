"""SEV-SNP certificates from AMD's Key Distribution Service (KDS).

KDS throttles hard, so each document is held on its own and a refusal costs no other.
"""

from functools import partial
from math import inf

from underseal_core.attestation import pki, snp, snp_report
from underseal_core.attestation.snp import Product
from underseal_core.attestation.types import SnpQuote
from underseal_core.errors import NetworkError
from underseal_net.remote.vendors.cache import Cache, Dated
from underseal_net.remote.vendors.crl import dated_crl
from underseal_net.remote.vendors.http import Throttled, Vendor


class AmdKds:
    def __init__(self, vendor: Vendor, kds: str, cache: Cache) -> None:
        self._vendor = vendor
        self._kds = kds
        self._cache = cache

    async def staple(self, raw: bytes, report: snp.UnverifiedReport) -> SnpQuote:
        report.vcek_path("Milan")  # Raises for a report that no VCEK can be fetched for.
        product = report.product or await self._cache.get(
            ("product", report.chip_id), "the VCEK", partial(self._find_product, raw, report)
        )
        ask, ark = await self._chain(product)
        vcek = await self._vcek(report, product, ask)

        async def fetch_crl() -> Dated[bytes]:
            answer = await self._vendor.fetch(f"{self._kds}/vcek/v1/{product}/crl")
            return dated_crl(answer.body, pki.load(ark, "the ARK"))

        crl = await self._cache.get(("crl", ark), "AMD's revocation list", fetch_crl)
        return SnpQuote(raw, vcek, ask, ark, crl)

    async def _chain(self, product: Product) -> tuple[bytes, bytes]:
        async def fetch() -> Dated[tuple[bytes, bytes]]:
            answer = await self._vendor.fetch(f"{self._kds}/vcek/v1/{product}/cert_chain")
            ask, ark = pki.from_pem(answer.body, "AMD's chain")
            if f"CN=ARK-{product}" not in pki.load(ark, "the ARK").parsed.subject.rfc4514_string():
                raise ValueError("the chain of another product")
            signed, root = _issued(ask, ark), _issued(ark, ark)
            return Dated((ask, ark), signed.not_before, min(signed.not_after, root.not_after), inf)

        return await self._cache.get(("chain", product), "AMD's certificates", fetch)

    async def _vcek(self, report: snp.UnverifiedReport, product: Product, ask: bytes) -> bytes:
        path = report.vcek_path(product)

        async def fetch() -> Dated[bytes]:
            der = (await self._vendor.fetch(self._kds + path)).body
            vcek = _issued(der, ask)
            tcb = snp_report.decode_tcb(report.reported_tcb, product)
            if snp.read_vcek(vcek, product) != (report.chip_id_on(product), tcb):
                raise ValueError("the VCEK of another chip or patch level")
            return Dated(der, vcek.not_before, vcek.not_after, inf)

        return await self._cache.get(("vcek", path, ask), "the VCEK", fetch)

    async def _find_product(self, raw: bytes, report: snp.UnverifiedReport) -> Dated[Product]:
        """Finds whose VCEK signed a version 2 report, which predates Turin and names no product."""
        failure = NetworkError("AMD has no VCEK that signed this report")
        for product in snp.PRODUCTS[:2]:
            try:
                ask, _ = await self._chain(product)
                vcek = pki.load(await self._vcek(report, product, ask), "the VCEK")
            except Throttled:
                raise
            except NetworkError as error:
                failure = error
                continue
            if pki.signed_p384(vcek.key, *report.signature, raw[: snp_report.SIGNED]):
                return Dated(product, 0, inf, inf)
        raise failure


def _issued(subject: bytes, issuer: bytes) -> pki.Certificate:
    role = "a certificate of AMD"
    certificate = pki.load(subject, role)
    certificate.parsed.verify_directly_issued_by(pki.load(issuer, role).parsed)
    return certificate
