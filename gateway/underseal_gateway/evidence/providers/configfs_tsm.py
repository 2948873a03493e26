"""TDX or SEV-SNP through Linux's configfs-tsm (Documentation/ABI/testing/configfs-tsm)."""

import secrets
from pathlib import Path

from underseal_gateway.evidence.providers.base import VMPL, MissingGrant, QuoteError


class ConfigfsTsm:
    def __init__(self, reports: Path = Path("/sys/kernel/config/tsm/report")) -> None:
        self._reports = reports

    def quote(self, report_data: bytes) -> bytes:
        entry = self._reports / f"underseal-{secrets.token_hex(16)}"
        try:
            entry.mkdir()
        except OSError as error:
            raise MissingGrant(
                f"cannot make an entry in {self._reports}: {error.strerror}",
                'volumes: ["/sys/kernel/config:/sys/kernel/config"] and a user who may write there',
            ) from None
        try:
            try:
                return _exchange(entry, report_data)
            finally:
                entry.rmdir()
        except OSError as error:
            raise QuoteError(f"configfs-tsm gave no quote: {error.strerror}") from None


def _exchange(entry: Path, report_data: bytes) -> bytes:
    writes = {"inblob": report_data}
    if (entry / "provider").read_bytes().strip() == b"sev_guest":
        writes["privlevel"] = b"%d" % VMPL
    for name, value in writes.items():
        (entry / name).write_bytes(value)
    quote = (entry / "outblob").read_bytes()
    # The kernel counts the writes to an entry.
    if (entry / "generation").read_bytes().strip() != b"%d" % len(writes):
        raise QuoteError("another process wrote to the gateway's configfs-tsm entry")
    return quote
