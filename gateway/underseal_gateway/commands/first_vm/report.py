"""Turns what was observed into a verdict for each test."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Literal, NamedTuple

from underseal_core.attestation import quote
from underseal_core.attestation.machine import TdxMeasurements
from underseal_core.attestation.untrusted import excerpt
from underseal_core.schema import digest
from underseal_core.workload.dstack import events
from underseal_gateway.commands.first_vm import probe, steps
from underseal_gateway.commands.first_vm.observe import Observation
from underseal_gateway.commands.first_vm.probe import Sighting
from underseal_gateway.commands.first_vm.steps import Hosting, Step

Seen = Mapping[Step, Observation]
Verdict = tuple[Literal["ok", "FAILED", "not run"], str]


class Row(NamedTuple):
    test: str
    verdict: str
    detail: str


def rows(hosting: Hosting, seen: Seen) -> Iterator[Row]:
    tests: list[tuple[str, Step, Callable[[], Verdict]]] = [
        ("closed-log", Step.START, lambda: _closed_log(hosting, seen[Step.START])),
        ("volume-boot", Step.REBOOT, lambda: _volume(seen, Step.REBOOT)),
        ("container-boot", Step.REBOOT, lambda: _container_boot(seen)),
        ("volume-update", Step.UPDATE, lambda: _volume(seen, Step.UPDATE)),
        ("container-update", Step.UPDATE, lambda: _container_update(seen[Step.UPDATE])),
    ]
    if not hosting.is_dstack:  # There the log can be opened only by a file that is no release.
        tests.append(("silenced-output", Step.UPDATE, lambda: _silenced(seen[Step.UPDATE])))
    tests += [
        ("seccomp", Step.SECCOMP, lambda: _granted(seen[Step.SECCOMP], steps.UNCONFINED)),
        ("device", Step.DEVICE, lambda: _granted(seen[Step.DEVICE], hosting.grant[1])),
        ("quote", Step.DEVICE, lambda: _quote(seen[Step.DEVICE])),
        ("env", Step.ENV, lambda: _env(seen[Step.ENV])),
    ]
    if hosting.is_dstack:
        tests.append(("events", Step.DEVICE, lambda: _events(hosting, seen[Step.DEVICE])))
    for test, step, judge in tests:
        if step in hosting.steps:
            yield Row(test, *(judge() if step in seen else ("not run", f"it needs step {step}")))


def facts(seen: Seen) -> dict[str, str]:
    """What the publisher needs of the machine. The quote lets them check the rest."""
    raw = _raw_quote(seen[Step.DEVICE]) if Step.DEVICE in seen else b""
    if not raw:
        return {}
    claimed = quote.parse(raw)
    registers = {k: v for k, v in asdict(claimed.measurements).items() if isinstance(v, str)}
    return {"hardware_id": claimed.hardware_id, **registers, "quote": raw.hex()}


def _closed_log(hosting: Hosting, seen: Observation) -> Verdict:
    if any(log.has_output for log in seen.logs):
        return "FAILED", "anyone can read a container's output, under a release's settings"
    if any(log.status == 200 for log in seen.logs):
        return "FAILED", "the log is open under a release's settings, though it lacks our line"
    # dstack has no route for a log that is not public.
    closed = (401, 403, 404) if hosting.is_dstack else (401, 403)
    for log in seen.logs:
        if log.status in closed:
            return "ok", f"the public log is closed (status {log.status})"
    return _log_unread(seen)


def _silenced(seen: Observation) -> Verdict:
    if any(log.has_output for log in seen.logs):
        return "FAILED", "the output of a container that is silenced like a model is public"
    if any(log.status == 200 and log.names_the_probe for log in seen.logs):
        return "ok", "the open log names the silenced container, and has none of its output"
    return _log_unread(seen)


def _log_unread(seen: Observation) -> Verdict:
    statuses = ", ".join(f"status {log.status}" for log in seen.logs) or "no answer"
    return "not run", f"the log's address showed nothing ({statuses}); open it and repeat the step"


def _volume(seen: Seen, step: Step) -> Verdict:
    earlier = [_sighting(seen[each]) for each in (Step.START, Step.REBOOT) if each is not step]
    if any(probe.mark(each.step, each.boot) in _sighting(seen[step]).marks for each in earlier):
        return "FAILED", f"a volume kept a file across the {step}, so the disk can carry code"
    return "ok", f"a volume was empty after the {step}"


def _container_boot(seen: Seen) -> Verdict:
    def containers(step: Step) -> set[str]:
        return {each.container for each in (seen[step].probe, seen[step].leftover) if each}

    if containers(Step.START) & containers(Step.REBOOT):
        return "FAILED", "Docker started a container of the earlier boot again"
    return "ok", "the containers were made anew after the reboot"


def _container_update(seen: Observation) -> Verdict:
    if seen.leftover:
        return "FAILED", "a `restart: always` container of the old file runs beside the new one"
    return "ok", "the old file's `restart: always` container no longer answers"


def _granted(seen: Observation, grant: str) -> Verdict:
    if seen.probe:
        return "ok", f"Docker started a container with {grant}"
    denial = next((log.denial for log in seen.logs if log.denial), None)
    cause = f"the log says: {denial}" if denial else "the log shows no refusal by a policy plugin"
    return "FAILED", f"no container with {grant} started; {cause}"


def _quote(seen: Observation) -> Verdict:
    attested = seen.probe and seen.probe.attested
    if not attested:
        return "not run", "it needs a container with the device"
    return "ok" if attested.ok else "FAILED", excerpt(attested.detail)


def _env(seen: Observation) -> Verdict:
    if seen.probe:
        return "ok", "the measured file started although COMPOSE_FILE named another"
    return "FAILED", "with COMPOSE_FILE=absent.yaml nothing started, so `.env` chooses the file"


def _events(hosting: Hosting, seen: Observation) -> Verdict:
    raw = _raw_quote(seen)
    measured = quote.parse(raw).measurements if raw else None
    if not isinstance(measured, TdxMeasurements):
        return "not run", "it needs a TDX quote"
    deployed = steps.file_for(hosting, Step.DEVICE, seen.image, unconfined=False)
    if measured.rtmr3 == events.replay(events.expected(digest(deployed))):
        return "ok", "RTMR3 holds this very file, and the events that clients require"
    return "FAILED", "RTMR3 is not what clients require: the file was changed, or the boot differs"


def _raw_quote(seen: Observation) -> bytes:
    return seen.probe.attested.raw if seen.probe and seen.probe.attested else b""


def _sighting(seen: Observation) -> Sighting:
    assert seen.probe, "a step that must start is recorded only with its probe"
    return seen.probe
