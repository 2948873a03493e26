"""Listening addresses and socket options."""

import re
import select
import socket
import struct
import sys
from contextlib import suppress

from underseal_core.errors import ConfigError

BACKLOG = 4096

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9.-]+)):([0-9]{1,5})")
# Python names only the options in the headers that it was built with, and conda-forge's are old.
_ON_LINUX = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 18, "TCP_NOTSENT_LOWAT": 25}


def split_address(listen: str, what: str = "the listening address") -> tuple[str, int]:
    """Returns host and port, or raises `ValueError`."""
    match = _ADDRESS.fullmatch(listen)
    if not match or int(match[3]) > 65535:
        raise ValueError(f"{what} must be HOST:PORT, like 127.0.0.1:8080 or [::]:443")
    return match[1] or match[2], int(match[3])


def address_of(sock: socket.socket) -> str:
    host, port = sock.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bind(listen: str, *, reuse_port: bool = False) -> socket.socket:
    """Returns a listening socket. `[::]` takes IPv4 as well."""
    try:
        host, port = split_address(listen)
        return socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            backlog=BACKLOG,
            reuse_port=reuse_port,
            dualstack_ipv6=host == "::",
        )
    except (OSError, ValueError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ConfigError(f"cannot listen on {listen!a}: {reason}") from None


def drop_when_stalled(sock: socket.socket, seconds: float) -> None:
    """Has Linux end the connection once the peer has vanished, or taken no byte, for so long.

    Only the kernel can tell a slow reader from one that has stopped. A peer that is merely
    silent answers the probes and stays.
    """
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    probe = max(1, int(seconds / 4))
    _tune(sock, "TCP_KEEPIDLE", probe)
    _tune(sock, "TCP_KEEPINTVL", probe)
    _tune(sock, "TCP_USER_TIMEOUT", int(seconds * 1000))


def limit_unsent(sock: socket.socket, size: int) -> None:
    """Has the kernel take no more while it holds `size` bytes that it has yet to send."""
    _tune(sock, "TCP_NOTSENT_LOWAT", size)


def _tune(sock: socket.socket, name: str, value: int) -> None:
    """Sets a TCP option if the system has it. A connection works without any of them."""
    option = _ON_LINUX[name] if sys.platform == "linux" else getattr(socket, name, None)
    if option is not None:
        with suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, option, value)


def has_unsent(sock: socket.socket) -> bool:
    """Says whether Linux holds bytes that the peer has yet to acknowledge."""
    if sys.platform == "win32":
        return False
    import fcntl  # Late, since the client's proxy loads this module on Windows too.
    import termios

    try:
        return any(fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4)))
    except (OSError, ValueError):
        return False


def peer_left(sock: socket.socket) -> bool:
    """Says whether the peer has reset the connection or, on Linux, closed it, without reading."""
    if sys.platform == "win32" or sock.fileno() < 0:
        return False
    poll = select.poll()
    poll.register(sock, getattr(select, "POLLRDHUP", 0))  # Errors are always reported.
    return bool(poll.poll(0))


def reset_on_close(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def hang_up(sock: socket.socket) -> None:
    """Ends the connection without closing the descriptor, which the event loop may own."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
