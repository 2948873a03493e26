"""Checks the event log that dstack returns with a quote, and says what it shows of the boot."""

from collections.abc import Sequence

import msgspec

from underseal._cli.inspect import checks
from underseal._cli.inspect.findings import Findings
from underseal_core.attestation.machine import TdxMeasurements
from underseal_core.attestation.untrusted import excerpt, parsing, read_json
from underseal_core.errors import FormatError, VerificationError
from underseal_core.schema import digest
from underseal_core.workload.dstack import events
from underseal_core.workload.dstack.events import Event, LogEntry


class _Answer(msgspec.Struct):
    event_log: str | list[LogEntry]  # dstack sends JSON in a string, which tools often unpack.


def read_log(answer: bytes) -> list[LogEntry]:
    log = read_json(answer, _Answer, "dstack's answer").event_log
    entries = events.read_log(log) if isinstance(log, str) else log
    if any(entry.imr not in range(4) for entry in entries):
        raise FormatError("dstack's event log names a register other than RTMR0 to RTMR3")
    return entries


def boot(
    found: Findings, measured: TdxMeasurements, log: Sequence[LogEntry], compose: bytes | None
) -> None:
    """Checks that the log replays to the quote, and only then believes what it says."""
    booted = None
    with found.checking("event-log"):
        booted = _replayed(measured, log)
        found.shown("event-log", f"its {len(log)} entries replay to RTMR0, RTMR1, RTMR2 and RTMR3")
    if booted is None:
        return

    # Once the system is ready, any container with dstack's socket may add an event of any name.
    names = [event.name for event in booted]
    ready = names.index("system-ready") if "system-ready" in names else len(names)
    settings = {event.name: event.payload for event in reversed(booted[:ready])}
    compose_sha256 = settings.get(events.COMPOSE, b"").hex()
    reason = events.deviation(booted, compose_sha256, events.GPU in settings)
    found.claims |= {
        "compose_sha256": compose_sha256 or "none",
        "disk": _disk(settings),
        "boot": f"not one that a release allows: {reason}"
        if reason
        else "one that a release allows",
    }
    if compose is None:
        found.skipped("workload", "give --compose app-compose.json to learn what the VM runs")
    else:
        with found.checking("workload"):
            _require_measured(compose, compose_sha256)
            found.shown("workload", "the VM measured this app-compose.json")
    found.skipped(
        "image",
        "the events are true only if dstack wrote them; compare MRTD and RTMR0 to RTMR2 with "
        "what dstack-mr computes for a production image",
    )


def _replayed(measured: TdxMeasurements, log: Sequence[LogEntry]) -> list[Event]:
    """Returns the events of RTMR3, or raises if any register is not the log's."""
    booted = events.of_rtmr3(log)
    with parsing("dstack's event log"):
        replayed = [
            events.extend(bytes.fromhex(entry.digest) for entry in log if entry.imr == number)
            for number in range(3)
        ]
    replayed.append(events.replay(booted))
    quoted = (measured.rtmr0, measured.rtmr1, measured.rtmr2, measured.rtmr3)
    if wrong := [f"RTMR{n}" for n in range(4) if replayed[n] != quoted[n]]:
        raise VerificationError("release", f"it does not replay to the quote's {', '.join(wrong)}")
    return [_as_measured(event) for event in booted]


def _as_measured(event: Event) -> Event:
    """Ends the name at its first colon. A log could hide an event by moving that boundary."""
    name, _, payload = b":".join((event.name.encode(), event.payload)).partition(b":")
    return Event(name.decode(), payload)


def _disk(settings: dict[str, bytes]) -> str:
    provider, encrypted = settings.get(events.KEY_PROVIDER), settings.get("storage-encrypted")
    if provider is None:
        return "may cross a boot: the log names no key provider"
    if provider != events.NO_KEY_PROVIDER:
        shown = excerpt(provider[:40].decode(errors="replace")) + "..." * (len(provider) > 40)
        return f"can cross a boot: its key comes from the provider {shown}"
    if encrypted != b"1":
        return "may cross a boot: the log does not show that it is encrypted"
    return "cannot cross a boot: its key is drawn anew at each one"


def _require_measured(compose: bytes, compose_sha256: str) -> None:
    if digest(compose) == compose_sha256:
        return
    for change, changed in checks.as_before_an_editor(compose):
        if digest(changed) == compose_sha256:
            raise VerificationError(
                "release",
                f"the VM did not measure these exact bytes, but it did measure this file {change}",
            )
    raise VerificationError(
        "release",
        f"the VM did not measure this file, whose SHA-256 is {digest(compose)}; "
        "it must be the whole app-compose.json, byte for byte",
    )
