"""What the gateway needs of a platform, beyond quotes."""

from typing import NamedTuple, Protocol


class Boot(NamedTuple):
    claim: bytes  # The evidence's `boot`, which clients check against the quote.
    summary: str  # For `doctor`, as is `flaw`.
    flaw: str | None = None  # Why clients will refuse this boot, whatever the release.


class GpuReading(NamedTuple):
    boot_quote: bytes  # The second half of its reportData is the nonce that the GPUs signed.
    document: bytes  # Their evidence, in the form that NRAS takes.


class Guest(Protocol):
    """The operating system of this very VM. Nothing that it returns has been verified."""

    async def boot(self, own_quote: bytes) -> Boot: ...

    async def gpus(self) -> GpuReading: ...
