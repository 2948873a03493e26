"""The events that dstack measures into RTMR3 as it boots, and those that a node must have."""

from collections.abc import Iterable, Sequence
from hashlib import sha256, sha384
from typing import Annotated

import msgspec

from underseal_core.attestation.untrusted import excerpt, parsing, read_json
from underseal_core.schema import Record

MAX_EVENTS = 64
GPU = "gpu-attestation"  # The OS checked the GPUs. Its payload differs at each boot.
COMPOSE = "compose-hash"
KEY_PROVIDER, NO_KEY_PROVIDER = "key-provider", b'{"name":"none","id":""}'

_TYPE = (0x08000001).to_bytes(4, "little")


class Event(Record, array_like=True):
    name: str
    payload: bytes


Events = Annotated[tuple[Event, ...], msgspec.Meta(max_length=MAX_EVENTS)]


class LogEntry(msgspec.Struct):
    """An entry of the event log that dstack returns with a quote. Payload and digest are hex."""

    imr: int
    event: str = ""
    event_payload: str = ""
    digest: str = ""


def read_log(event_log: str) -> list[LogEntry]:
    return read_json(event_log.encode("utf-8", "replace"), list[LogEntry], "dstack's event log")


def of_rtmr3(log: Iterable[LogEntry]) -> tuple[Event, ...]:
    """The log's own digests of these are never used: they need not be of the names beside them."""
    with parsing("dstack's event log"):
        return tuple(Event(e.event, bytes.fromhex(e.event_payload)) for e in log if e.imr == 3)


def extend(digests: Iterable[bytes]) -> str:
    """The value of a register that has been extended with each digest in turn."""
    register = bytes(48)
    for digest in digests:
        register = sha384(register + digest).digest()
    return register.hex()


def replay(events: Iterable[Event]) -> str:
    """The RTMR3 that these events leave."""
    return extend(
        sha384(b":".join((_TYPE, event.name.encode(), event.payload))).digest() for event in events
    )


def expected(compose_sha256: str) -> tuple[Event, ...]:
    """The boot of a VM without GPUs that draws a new disk key and runs no script."""
    compose = bytes.fromhex(compose_sha256)
    return (
        Event("system-preparing", b""),
        Event("app-id", compose[:20]),
        Event(COMPOSE, compose),
        Event("gpu-policy-hash", sha256(b"{}").digest()),  # The default, which is the strictest.
        Event("instance-id", b""),
        Event("boot-mr-done", b""),
        Event(KEY_PROVIDER, NO_KEY_PROVIDER),
        Event("storage-fs", b"zfs"),
        Event("storage-encrypted", b"1"),
        Event("system-ready", b""),
    )


def deviation(events: Sequence[Event], compose_sha256: str, gpu: bool) -> str | None:
    """Says how a boot differs from the expected one, if it does."""
    wanted, found = expected(compose_sha256), list(events)
    if any(event.name == KEY_PROVIDER and event.payload != NO_KEY_PROVIDER for event in found):
        return "its disk key outlives a boot, so other software may have left code on the disk"
    if gpu:
        # Its place differs between versions. Any place before the disk is made is the OS's own.
        names = [event.name for event in found]
        if GPU not in names[: len(wanted) - 2]:
            return "its release uses GPUs, but dstack attested none as it booted"
        del found[names.index(GPU)]
    for event, right in zip(found, wanted, strict=False):
        if event.name != right.name:
            return f"it measured the event {excerpt(event.name)} in place of {right.name}"
        if event != right:
            return f"its event {right.name} has another value than a release allows"
    if len(found) > len(wanted):
        return f"it measured the event {excerpt(found[len(wanted)].name)} after its boot"
    if len(found) < len(wanted):
        return f"its boot lacks the event {wanted[len(found)].name}"
    return None
