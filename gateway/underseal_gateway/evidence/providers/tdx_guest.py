"""TDX as SCRT Labs hosts it: a TDREPORT from the driver, which the host turns into a quote."""

import fcntl
import socket
import struct
import time
from pathlib import Path

from underseal_gateway.evidence.providers.base import MissingGrant, QuoteError, open_device

_GET_REPORT0 = 0xC4405401  # _IOWR('T', 1, 1088): reportData in, TDREPORT out.
_REPORT_SIZE = 1024

# Intel's Quote Generation Service (QGS), on the host.
_QGS = (2, 4050)
_VSOCK_GRANT = 'security_opt: ["seccomp=unconfined"]'  # Docker's default profile refuses vsocks.
_LENGTH = struct.Struct(">I")
# Major, minor, type, size, error, then the sizes of the message's two parts.
_HEADER = struct.Struct("<HHIIIII")
_GET_QUOTE_REQUEST, _GET_QUOTE_RESPONSE = 0, 1
_MAX_RESPONSE = 16 << 10


class TdxGuest:
    def __init__(self, device: Path = Path("/dev/tdx_guest"), timeout: float = 10) -> None:
        self._device = device
        self._timeout = timeout

    def quote(self, report_data: bytes) -> bytes:
        report = self._report(report_data)
        size = _HEADER.size + _REPORT_SIZE
        request = _HEADER.pack(1, 0, _GET_QUOTE_REQUEST, size, 0, _REPORT_SIZE, 0) + report
        try:
            return _quote_in(self._exchange(request))
        except OSError as error:
            reason = error.strerror or "timed out"
            raise QuoteError(f"the host's quote service did not answer: {reason}") from None

    def _report(self, report_data: bytes) -> bytes:
        argument = bytearray(report_data + bytes(_REPORT_SIZE))
        with open_device(self._device, _VSOCK_GRANT) as device:
            try:
                fcntl.ioctl(device, _GET_REPORT0, argument)
            except OSError as error:
                raise QuoteError(f"{self._device} gave no report: {error.strerror}") from None
        return bytes(argument[-_REPORT_SIZE:])

    def _exchange(self, request: bytes) -> bytes:
        try:
            connection = socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM)
        except PermissionError:
            raise MissingGrant("this container may not open a vsock", _VSOCK_GRANT) from None
        # One deadline for the whole exchange, or the host could drip bytes for ever.
        deadline = time.monotonic() + self._timeout
        with connection:
            connection.settimeout(self._timeout)
            connection.connect(_QGS)
            connection.sendall(_LENGTH.pack(len(request)) + request)
            (size,) = _LENGTH.unpack(_receive(connection, _LENGTH.size, deadline))
            if not _HEADER.size <= size <= _MAX_RESPONSE:
                raise QuoteError(f"the host's quote service announced {size:,} bytes")
            return _receive(connection, size, deadline)


def _receive(connection: socket.socket, size: int, deadline: float) -> bytes:
    data = bytearray()
    while len(data) < size:
        left = deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        connection.settimeout(left)
        piece = connection.recv(size - len(data))
        if not piece:
            raise QuoteError("the host's quote service hung up early")
        data += piece
    return bytes(data)


def _quote_in(message: bytes) -> bytes:
    major, _, kind, size, error, id_size, quote_size = _HEADER.unpack_from(message)
    if error:
        raise QuoteError(f"the host's quote service failed with error {error:#x}")
    if (major, kind) != (1, _GET_QUOTE_RESPONSE):
        raise QuoteError("the host's quote service answered with another kind of message")
    if not len(message) == size == _HEADER.size + id_size + quote_size:
        raise QuoteError("the lengths in the host's quote do not add up")
    return message[_HEADER.size + id_size :]
