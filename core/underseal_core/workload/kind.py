"""What the checks need to know of a platform that boots a compose file."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from underseal_core.attestation.machine import Machine


class Software(Protocol):
    """A release or a backend, as the manifest lists it."""

    @property
    def workload(self) -> str: ...

    @property
    def compose_sha256(self) -> str: ...

    @property
    def images(self) -> Sequence[Any]: ...

    @property
    def gpu(self) -> bool: ...


class Kind(NamedTuple):
    """`boot` is what a machine says of its own boot. Only a match with its quote proves that."""

    title: str
    images: tuple[type, ...]  # The records that describe its boot images.
    # What the platform leaves its operator free to do, or None if it measures all that runs.
    operator_could: str | None
    # Whether the machine's measurements are those of this software, given `boot`.
    matches: Callable[[Machine, Software, bytes], bool]
    # Returns the image that matches, or raises if there is none or the boot is not fit to serve.
    accept: Callable[[Machine, Software, bytes], Any]
    describe: Callable[[Any], str]  # One of its images, in a few words.
