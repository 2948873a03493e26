"""Works out which address a request counts against."""

import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from ipaddress import ip_network

from underseal_net import sockets

_MAPPED = bytes(10) + b"\xff\xff"
_IPV6_PREFIX = 56  # What a home or small office is commonly given.


def pack(text: str) -> bytes | None:
    """Returns sixteen bytes, with IPv4 in its mapped form, so that an address has one spelling."""
    try:
        if ":" in text:
            return socket.inet_pton(socket.AF_INET6, text.partition("%")[0])
        return _MAPPED + socket.inet_pton(socket.AF_INET, text)
    except (OSError, ValueError):
        return None


def subscriber(address: bytes) -> bytes:
    return address if address.startswith(_MAPPED) else address[: _IPV6_PREFIX // 8]


class Proxies:
    def __init__(self, networks: Iterable[str]) -> None:
        self._ranges = [
            (first, last)
            for network in map(ip_network, networks)
            if (first := pack(str(network[0]))) and (last := pack(str(network[-1])))
        ]

    def __contains__(self, address: bytes) -> bool:
        return any(first <= address <= last for first, last in self._ranges)

    def client(self, peer: bytes, forwarded_for: Sequence[str]) -> bytes:
        """Returns the last hop that is no trusted proxy. All before it is the client's own word."""
        hops = ",".join(forwarded_for).split(",")
        while hops and peer in self:
            hop = hops.pop().strip()
            with suppress(ValueError):  # Some proxies add the port.
                hop = sockets.split_address(hop)[0]
            if (address := pack(hop)) is None:
                break
            peer = address
        return peer
