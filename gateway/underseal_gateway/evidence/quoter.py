"""Takes quotes from a provider that may stall or lie."""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import suppress
from hashlib import sha256

from underseal_core.attestation import quote
from underseal_core.errors import FormatError
from underseal_core.protocol.evidence import statement_binding
from underseal_gateway.evidence.providers import QuoteError, QuoteProvider

QUOTE_TIMEOUT = 20

# Its label is not a statement's, so such a quote can never answer a client's challenge.
_GPU_BINDING = sha256(b"underseal gpu nonce v1").digest()


class Quoter:
    """Gets quotes, as the only caller of a provider. It cannot quote a chosen reportData[0:32]."""

    def __init__(self, provider: QuoteProvider) -> None:
        self._provider = provider
        self._call: Future[bytes] | None = None

    async def quote(self, statement: bytes, nonce_root: bytes) -> bytes:
        if len(nonce_root) != 32:
            raise ValueError("the root of the nonces must have 32 bytes")
        return await self._quote(statement_binding(statement) + nonce_root)

    async def for_gpus(self, nonce: bytes) -> bytes:
        """Quotes the nonce that this VM's GPUs are to sign."""
        return await self._quote(_GPU_BINDING + nonce)

    async def _quote(self, report_data: bytes) -> bytes:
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
