"""SEV-SNP through Linux's sev-guest driver (include/uapi/linux/sev-guest.h)."""

import ctypes
import errno
import fcntl
import struct
import time
from pathlib import Path

from underseal_core.attestation import snp_report
from underseal_gateway.evidence.providers.base import VMPL, QuoteError, open_device

_SNP_GET_REPORT = 0xC0205300  # _IOWR('S', 0, 32)
# Message version, request address, response address, firmware error, VMM error.
_ARGUMENT = struct.Struct("<B7xQQII")
_REQUEST = struct.Struct("<64sI28x")
_RESPONSE = struct.Struct("<II24x")  # Status and the size of the report that follows.
_RESPONSE_SIZE = 4000

LEAST_INTERVAL = 2.0  # Seconds. It is what the driver itself waits when it is throttled.


class SevGuest:
    """Asks for reports, leaving `LEAST_INTERVAL` between them.

    The driver retries a request that the host throttles. After a minute of that it discards the
    guest's key until the next boot, so a flood of challenges must not become one of requests.
    """

    def __init__(self, device: Path = Path("/dev/sev-guest")) -> None:
        self._device = device
        self._not_before = 0.0

    def quote(self, report_data: bytes) -> bytes:
        time.sleep(max(0.0, self._not_before - time.monotonic()))
        try:
            return self._report(report_data)
        finally:
            self._not_before = time.monotonic() + LEAST_INTERVAL

    def _report(self, report_data: bytes) -> bytes:
        # The driver follows pointers to these two, so they must outlive the call.
        request = ctypes.create_string_buffer(_REQUEST.pack(report_data, VMPL), _REQUEST.size)
        response = ctypes.create_string_buffer(_RESPONSE_SIZE)
        argument = bytearray(
            _ARGUMENT.pack(1, ctypes.addressof(request), ctypes.addressof(response), 0, 0)
        )
        with open_device(self._device) as device:
            try:
                fcntl.ioctl(device, _SNP_GET_REPORT, argument)
            except OSError as error:
                if error.errno == errno.ENOTTY:
                    raise QuoteError(
                        f"{self._device} gives no more reports: Linux discards the guest's key "
                        "once a request has failed or timed out; reboot the VM"
                    ) from None
                *_, firmware, host = _ARGUMENT.unpack(argument)
                raise QuoteError(
                    f"{self._device} gave no report: {error.strerror} "
                    f"(firmware error {firmware:#x}, host error {host:#x})"
                ) from None
        status, size = _RESPONSE.unpack_from(response.raw)
        if status:
            raise QuoteError(f"the SEV firmware refused the request with status {status:#x}")
        if size != snp_report.SIZE:
            raise QuoteError(
                f"the SEV firmware's report has {size:,} bytes, not {snp_report.SIZE:,}"
            )
        return response.raw[_RESPONSE.size : _RESPONSE.size + size]
