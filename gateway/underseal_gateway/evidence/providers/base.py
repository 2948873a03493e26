"""What the providers share."""

from io import FileIO
from pathlib import Path
from typing import Protocol

from underseal_core.errors import Error

# SecretVM's own SEV-SNP reports carry this level, so it is the one known to be granted there.
VMPL = 1


class QuoteProvider(Protocol):
    def quote(self, report_data: bytes) -> bytes:
        """Blocks until the hardware has signed these 64 bytes."""


class QuoteError(Error):
    """The hardware or its host gave no usable quote."""


class MissingGrant(QuoteError):
    """The container lacks something that the compose file has to give it."""

    def __init__(self, problem: str, grant: str) -> None:
        super().__init__(f"{problem}; the gateway's service in the compose file needs {grant}")


def open_device(path: Path, *other_grants: str) -> FileIO:
    try:
        return path.open("r+b", buffering=0)
    except OSError as error:
        grant = " and ".join([f'devices: ["{path}:{path}"]', *other_grants])
        if isinstance(error, PermissionError):
            grant += " and a user who may open that device"
        raise MissingGrant(f"cannot open {path}: {error.strerror}", grant) from None
