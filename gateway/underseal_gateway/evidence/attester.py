"""This machine's evidence: fresh quotes with their collateral, and the verdict on its GPUs."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import aclosing, suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar, get_args

from underseal_core.attestation import nvidia, quote, snp
from underseal_core.attestation.types import Policy, Quote, SimulatedRoots, SnpTcb, TdxStatus
from underseal_core.errors import Error, FormatError, VerificationError
from underseal_core.protocol.boot_quote import gpu_nonce
from underseal_core.protocol.evidence import GpuEvidence, statement_binding
from underseal_core.protocol.gateway_config import GatewayConfig, HardwareConfig
from underseal_gateway.evidence.providers import (
    ConfigfsTsm,
    QuoteError,
    QuoteProvider,
    SevGuest,
    TdxGuest,
)
from underseal_net.process import events
from underseal_net.remote.secretvm import AttestServer, Origin, tls_context
from underseal_net.remote.vendors import Throttled, Vendors
from underseal_net.upstream.fetcher import PoolFetcher

T = TypeVar("T")

QUOTE_TIMEOUT = 20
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


def real_platform(config: HardwareConfig) -> Platform:
    providers: dict[str, Callable[[], QuoteProvider]] = {
        "tdx-guest": TdxGuest,
        "configfs-tsm": ConfigfsTsm,
        "sev-guest": SevGuest,
    }
    return Platform(providers[config.provider](), Vendors(PoolFetcher()), None)


class Quoter:
    """Gets quotes, as the only caller of a provider. It cannot quote a chosen reportData[0:32]."""

    def __init__(self, provider: QuoteProvider) -> None:
        self._provider = provider
        self._call: Future[bytes] | None = None

    async def quote(self, statement: bytes, nonce_root: bytes) -> bytes:
        if len(nonce_root) != 32:
            raise ValueError("the root of the nonces must have 32 bytes")
        report_data = statement_binding(statement) + nonce_root
        try:
            async with asyncio.timeout(QUOTE_TIMEOUT):
                raw = await self._take(report_data)
            quoted = quote.parse(raw).report_data
        except TimeoutError:
            raise QuoteError(f"no quote came within {QUOTE_TIMEOUT} seconds") from None
        except FormatError as error:
            raise QuoteError(f"the host sent no usable quote: {error}") from None
        if quoted != report_data:
            raise QuoteError("the quote does not hold the reportData that was sent")
        return raw

    async def _take(self, report_data: bytes) -> bytes:
        """Calls the provider, once at a time, so that a host that stalls holds only one thread."""
        while self._call and not self._call.done():
            with suppress(Exception):  # Its failure is for its own caller.
                await asyncio.wrap_future(self._call)
        call = self._call = Future()
        call.set_running_or_notify_cancel()

        def run() -> None:
            try:
                call.set_result(self._provider.quote(report_data))
            except Exception as error:
                call.set_exception(error)

        # Not an executor: Python waits for an executor's threads before it exits.
        threading.Thread(target=run, name="quote", daemon=True).start()
        return await asyncio.wrap_future(call)


class Attester:
    def __init__(self, config: GatewayConfig, platform: Platform) -> None:
        self._hardware = config.hardware
        self._platform = platform
        self._quoter = Quoter(platform.provider)
        self._latest = b""  # A quote that stands for this machine when collateral is renewed.
        self._gpu_document = b""
        self.app_id = b""
        self.gpu: GpuEvidence | None = None

    async def start(self) -> None:
        """Gets a first quote and the verdict on any configured GPUs, and raises if either fails."""
        fresh = await retry_if_throttled(lambda: self.attest(b"start", bytes(32)))
        if self._hardware.attest_url is None:
            return
        async with aclosing(PoolFetcher(tls_context())) as fetcher:
            server = await AttestServer.connect(Origin(self._hardware.attest_url, fetcher))
            self.app_id = await server.app_id()
            if not self._hardware.gpu:
                return
            self._gpu_document = await server.gpu()
        gpu = await retry_if_throttled(lambda: self._gpu_evidence(server.quote))
        self.verify_gpu(gpu, fresh)
        self.gpu = gpu

    async def attest(self, statement: bytes, nonce_root: bytes) -> Quote:
        raw = await self._quoter.quote(statement, nonce_root)
        stapled = await self._platform.vendors.staple(raw)
        self._latest = raw
        return stapled

    def verify_gpu(self, gpu: GpuEvidence, fresh: Quote) -> None:
        """Checks that NVIDIA passed the GPUs that this very VM named when it booted, or raises."""
        roots, now = self._platform.roots, int(time.time())
        boot, own = quote.parse(gpu.boot_quote.raw), quote.parse(fresh.raw)
        if (boot.measurements, boot.hardware_id) != (own.measurements, own.hardware_id):
            raise VerificationError("gpu", "the attest server's quote is not of this VM")
        nvidia.verify(gpu.token, gpu_nonce(boot.report_data), roots, now)
        try:
            quote.verify(fresh, ANY_PATCH_LEVEL, roots, now)
        except VerificationError:
            return  # Debug mode, say. The boot quote fails alike, and clients will say why.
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
