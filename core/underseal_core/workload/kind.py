"""What the checks need to know of a platform that boots a compose file."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from underseal_core.attestation.machine import Machine


class Software(Protocol):
    """A release or a backend, as the manifest lists it."""

    @property
    def compose_sha256(self) -> str: ...

    @property
    def images(self) -> Sequence[Any]: ...


class Kind(NamedTuple):
    """`boot` is what a machine says of its own boot. Only a match with its quote proves that."""

    title: str
    # Whether the machine's measurements are those of this software, given `boot`.
    matches: Callable[[Machine, Software, bytes], bool]
    # Returns the image that matches, or raises if there is none or it is not fit to serve.
    accept: Callable[[Machine, Software, bytes], Any]
    describe: Callable[[Any], str]  # One of its images, in a few words.
    # From the reportData of a boot quote: whether it binds GPUs, and the nonce that they signed.
    has_gpu: Callable[[bytes], bool]
    gpu_nonce: Callable[[bytes], bytes]
