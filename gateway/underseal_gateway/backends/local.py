"""A model server in the gateway's own compose file, and the rule for what counts as one.

A name never counts: the host controls DNS, and Docker forwards a stopped container's name to it.
"""

import sys
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from underseal_core.errors import ConfigError, NetworkError
from underseal_core.protocol.gateway_config import ModelConfig
from underseal_core.urls import host_of, is_loopback
from underseal_gateway.backends.failure import model_down
from underseal_gateway.backends.health import Health
from underseal_gateway.backends.seats import Seats
from underseal_net.upstream.pool import Pool, Response

ROUTES = Path("/proc/net/route")

_PRIVATE = tuple(map(IPv4Network, ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16")))  # RFC 1918.
_RTF_GATEWAY = 2


class LocalBackend:
    def __init__(self, model: ModelConfig, routes: Path) -> None:
        host = host_of(model.api_url, "api_url")
        if not is_loopback(host) and not _on_internal_network(host, routes):
            raise ConfigError(
                f"model {model.name}: {host} may lie outside this machine, where prompts could be "
                "read. Use loopback or a fixed private IPv4 address on an internal network of the "
                'compose file; for another SecretVM, set tags = ["tee"]'
            )
        self._pool = Pool(model.api_url)
        self.health = Health(model.api_url, model.server)
        self.seats = Seats(model.api_url) if model.server == "llama.cpp" else None

    async def reach(self) -> None:
        await self.health.recheck()
        if self.health.doubted:
            raise model_down()
        try:
            await self._pool.reach()
        except NetworkError:
            self.health.doubted = True  # When it listens again, it may still be loading.
            raise model_down() from None

    async def post(self, path: str, headers: Sequence[tuple[str, str]], body: bytes) -> Response:
        return await self.health.unless_hung(self._pool.request("POST", path, headers, body))

    def close(self) -> None:
        self._pool.close()
        self.health.close()
        if self.seats:
            self.seats.close()


def _on_internal_network(host: str, routes: Path) -> bool:
    """Whether the route to `host` uses an interface through which nothing is routed onward."""
    try:
        address = IPv4Address(host)
    except ValueError:
        return False
    try:
        rows = [line.split() for line in routes.read_text().splitlines()[1:]]
    except OSError as error:
        raise ConfigError(f"cannot tell whether {host} is local: {error}") from None

    outward, matching = set(), []
    for interface, destination, _, flags, _, _, _, mask, *_ in rows:
        network = IPv4Network((_address(destination), int(mask, 16).bit_count()))
        if int(flags, 16) & _RTF_GATEWAY or network.prefixlen == 0:
            outward.add(interface)
        if address in network:
            matching.append((network.prefixlen, interface))
    longest = max((length for length, _ in matching), default=None)
    used = {interface for length, interface in matching if length == longest}
    return any(address in private for private in _PRIVATE) and bool(used) and not used & outward


def _address(field: str) -> bytes:
    """Reads an address, which the kernel prints as one integer in the machine's byte order."""
    return int(field, 16).to_bytes(4, sys.byteorder)
