"""This machine's evidence: fresh quotes with their collateral, and the verdict on its GPUs."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TypeVar, get_args

from underseal_core.attestation import nvidia, quote, snp
from underseal_core.attestation.machine import Machine
from underseal_core.attestation.types import Policy, Quote, SimulatedRoots, SnpTcb, TdxStatus
from underseal_core.errors import Error, VerificationError
from underseal_core.protocol.boot_quote import gpu_nonce
from underseal_core.protocol.evidence import GpuEvidence
from underseal_core.protocol.gateway_config import DSTACK_USER_CONFIG, GatewayConfig, HardwareConfig
from underseal_gateway.evidence.boot import Boot, guest_of
from underseal_gateway.evidence.providers import PROVIDERS, QuoteProvider
from underseal_gateway.evidence.quoter import Quoter
from underseal_net.process import events
from underseal_net.remote.vendors import Throttled, Vendors
from underseal_net.upstream.fetcher import PoolFetcher

T = TypeVar("T")

RENEWAL_CHECK = 15
# Clients judge the patch level, each by its own policy.
ANY_PATCH_LEVEL = Policy(get_args(TdxStatus), dict.fromkeys(snp.PRODUCTS, SnpTcb(0, 0, 0, 0)))

_START_ATTEMPTS, _LONGEST_START_WAIT = 5, 60


class EvidenceEvent(StrEnum):
    EVIDENCE_LAPSED = "hardware_evidence_lapsed"
    EVIDENCE_RESTORED = "hardware_evidence_restored"


@dataclass(frozen=True)
class Platform:
    provider: QuoteProvider
    vendors: Vendors
    roots: SimulatedRoots | None
    user_config: Path = Path(DSTACK_USER_CONFIG)  # Where a host that supplies a file puts it.


def real_platform(config: HardwareConfig) -> Platform:
    return Platform(PROVIDERS[config.provider](), Vendors(PoolFetcher()), None)


class Attester:
    def __init__(self, config: GatewayConfig, platform: Platform) -> None:
        self._has_gpu = config.hardware.gpu
        self._platform = platform
        self._quoter = Quoter(platform.provider)
        self._guest = guest_of(config.hardware, platform.provider, self._quoter)
        self._latest = b""  # A quote that stands for this machine when collateral is renewed.
        self._gpu_document = b""
        self.boot = Boot(b"", "")
        self.gpu: GpuEvidence | None = None

    async def start(self) -> None:
        """Gets a first quote, the VM's boot and the verdict on any GPUs. Raises if one fails."""
        fresh = await retry_if_throttled(lambda: self.attest(b"start", bytes(32)))
        self.boot = await self._guest.boot(fresh.raw)
        if not self._has_gpu:
            return
        boot_quote, self._gpu_document = await self._guest.gpus()
        gpu = await retry_if_throttled(lambda: self._gpu_evidence(boot_quote))
        self.verify_gpu(gpu, fresh)
        self.gpu = gpu

    async def attest(self, statement: bytes, nonce_root: bytes) -> Quote:
        raw = await self._quoter.quote(statement, nonce_root)
        stapled = await self._platform.vendors.staple(raw)
        self._latest = raw
        return stapled

    def machine(self) -> Machine:
        """What this VM's last quote says of it. It is not verified: no client relies on it."""
        return quote.claimed(self._latest)

    def verify_gpu(self, gpu: GpuEvidence, fresh: Quote) -> None:
        """Checks that NVIDIA passed the GPUs that this very VM names in a quote, or raises."""
        roots, now = self._platform.roots, int(time.time())
        boot, own = quote.parse(gpu.boot_quote.raw), quote.parse(fresh.raw)
        if (boot.measurements, boot.hardware_id) != (own.measurements, own.hardware_id):
            raise VerificationError("gpu", "the boot quote is not of this VM")
        nvidia.verify(gpu.token, gpu_nonce(boot.report_data), roots, now)
        try:
            quote.verify(gpu.boot_quote, ANY_PATCH_LEVEL, roots, now)
        except VerificationError as error:
            raise VerificationError("gpu", f"the boot quote fails: {error.detail}") from None

    async def maintain(self) -> None:
        lapsed = False
        while True:
            await asyncio.sleep(RENEWAL_CHECK)
            was_lapsed, lapsed = lapsed, not await self.renew()
            if lapsed != was_lapsed:
                events.emit(
                    EvidenceEvent.EVIDENCE_LAPSED if lapsed else EvidenceEvent.EVIDENCE_RESTORED
                )

    async def renew(self) -> bool:
        """Lets `Vendors` renew what is due. Returns whether all that is stapled still holds."""
        try:
            await self._platform.vendors.staple(self._latest)
            if self.gpu:
                # A new verdict is stapled even if it is negative, so that clients learn of it.
                self.gpu = gpu = await self._gpu_evidence(self.gpu.boot_quote.raw)
                nonce = quote.parse(gpu.boot_quote.raw).report_data[32:]
                nvidia.verify(gpu.token, nonce, self._platform.roots, int(time.time()))
        except Error:
            return False
        return True

    async def _gpu_evidence(self, boot_quote: bytes) -> GpuEvidence:
        vendors = self._platform.vendors
        return GpuEvidence(
            await vendors.staple(boot_quote), await vendors.gpu_token(self._gpu_document)
        )


async def retry_if_throttled(fetch: Callable[[], Awaitable[T]]) -> T:
    """Calls `fetch` again after short throttling, as a restart would only ask for it all again."""
    for _ in range(_START_ATTEMPTS - 1):
        try:
            return await fetch()
        except Throttled as error:
            if error.seconds > _LONGEST_START_WAIT:
                raise
            await asyncio.sleep(error.seconds + 0.1)
    return await fetch()
