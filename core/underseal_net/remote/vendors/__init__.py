"""Fetches from Intel, AMD and NVIDIA what a client needs to verify a quote offline.

A document is kept only if it is current and its signatures agree, so rubbish never displaces what
is held. Whose root it ends at and what it says are for the verifier: bad news is passed on.
"""

import time
from contextlib import aclosing
from dataclasses import dataclass
from typing import Self

from underseal_core.attestation import quote, tdx
from underseal_core.attestation.types import GpuToken, Quote, TdxQuote
from underseal_core.urls import require_https
from underseal_net.fetch import Fetcher
from underseal_net.remote.vendors.amd import AmdKds
from underseal_net.remote.vendors.cache import Cache
from underseal_net.remote.vendors.http import Clock, Throttled, Vendor
from underseal_net.remote.vendors.intel import IntelPcs
from underseal_net.remote.vendors.nvidia import NvidiaNras

__all__ = ["Throttled", "VendorUrls", "Vendors"]


@dataclass(frozen=True)
class VendorUrls:
    pcs: str = "https://api.trustedservices.intel.com"
    intel_certificates: str = "https://certificates.trustedservices.intel.com"
    kds: str = "https://kdsintf.amd.com"
    nras: str = "https://nras.attestation.nvidia.com"

    def __post_init__(self) -> None:
        for url in (self.pcs, self.intel_certificates, self.kds, self.nras):
            require_https(url, "a vendor's address")

    @classmethod
    def under(cls, base_url: str) -> Self:
        """All vendors at one origin, with their real paths."""
        base = base_url.rstrip("/")
        return cls(base, base, base, base)


_REAL = VendorUrls()


class Vendors:
    """Supplies collateral and GPU tokens from a cache, which it fills from the vendors.

    Renewal starts when a call finds it due, so call now and then even while idle.
    A call raises `NetworkError` when nothing valid is held and nothing can be had.
    """

    def __init__(
        self, fetcher: Fetcher, urls: VendorUrls = _REAL, clock: Clock = time.time
    ) -> None:
        self._fetcher = fetcher
        self._cache = cache = Cache(clock)
        pcs = Vendor("Intel's PCS", fetcher, clock)
        self._intel = IntelPcs(pcs, urls.pcs, urls.intel_certificates, cache)
        self._amd = AmdKds(Vendor("AMD's KDS", fetcher, clock), urls.kds, cache)
        self._nvidia = NvidiaNras(Vendor("NVIDIA's NRAS", fetcher, clock), urls.nras, cache)

    async def staple(self, raw_quote: bytes) -> Quote:
        view = quote.parse(raw_quote)
        if isinstance(view, tdx.UnverifiedQuote):
            return TdxQuote(raw_quote, await self._intel.collateral(view))
        return await self._amd.staple(raw_quote, view)

    async def gpu_token(self, gpu_document: bytes) -> GpuToken:
        return await self._nvidia.token(gpu_document)

    async def aclose(self) -> None:
        async with aclosing(self._fetcher):
            await self._cache.aclose()
