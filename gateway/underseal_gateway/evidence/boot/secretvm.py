"""A SecretVM, whose attest server keeps what the VM read as it booted."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from underseal_core.errors import ConfigError
from underseal_core.protocol.gateway_config import SECRETVM_ATTEST_URL, SECRETVM_HOST
from underseal_core.urls import host_of, is_loopback
from underseal_gateway.evidence.boot.base import Boot, GpuReading
from underseal_net.remote.secretvm import AttestServer, Origin, tls_context
from underseal_net.upstream.fetcher import PoolFetcher


class SecretVm:
    def __init__(self, attest_url: str | None) -> None:
        self._url = attest_url

    async def boot(self, own_quote: bytes) -> Boot:
        app_id = b""
        if self._url is not None:
            async with _own_server(self._url) as server:
                app_id = await server.app_id()
        return Boot(app_id, f"SecretVM, app id {app_id.hex() or 'none'}")

    async def gpus(self) -> GpuReading:
        assert self._url is not None  # A configuration with GPUs has one.
        async with _own_server(self._url) as server:
            return GpuReading(server.quote, await server.gpu())


@asynccontextmanager
async def _own_server(url: str) -> AsyncIterator[AttestServer]:
    """Connects inside this VM alone. On TDX nothing in a quote tells a VM from its twin."""
    host = host_of(url, "attest_url")
    if host != SECRETVM_HOST and not is_loopback(host):
        raise ConfigError(
            f'hardware.attest_url must be this VM\'s own, such as "{SECRETVM_ATTEST_URL}": '
            "another address could serve the GPU evidence of another VM"
        )
    async with aclosing(PoolFetcher(tls_context())) as fetcher:
        yield await AttestServer.connect(Origin(url, fetcher))
