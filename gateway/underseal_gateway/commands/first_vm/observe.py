"""Looks at the VM from outside, as anyone could, once the operator has done a step."""

import re
from collections.abc import Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Literal

from underseal_core.attestation.untrusted import excerpt
from underseal_core.errors import ConfigError, NetworkError, TooLarge
from underseal_core.schema import Record, from_json
from underseal_gateway.commands.first_vm import probe, steps
from underseal_gateway.commands.first_vm.probe import Sighting
from underseal_gateway.commands.first_vm.steps import Hosting, Step
from underseal_net.fetch import Fetcher
from underseal_net.remote import secretvm
from underseal_net.upstream.fetcher import PoolFetcher

SECONDS = 10
MAX_LOG = 16 << 20
_DSTACK_AGENT = 8090


@dataclass(frozen=True)
class Addresses:
    probe: str
    leftover: str
    logs: tuple[str, ...]

    @classmethod
    def of(cls, hosting: Hosting, host: str) -> "Addresses":
        logs = tuple(f"https://{host}:{port}/logs" for port in secretvm.PORTS)
        if hosting.is_dstack:
            logs = (f"http://{host}:{_DSTACK_AGENT}/logs/{steps.PROJECT}?text=true&bare=true",)
        return cls(f"http://{host}:{probe.PORT}/", f"http://{host}:{steps.LEFTOVER_PORT}/", logs)


class Log(Record):
    """What one address of the public log gave. The log itself is not kept."""

    status: int
    names_the_probe: bool
    has_output: bool
    denial: str  # The last line in which Docker's policy plugin refused something.


class Observation(Record):
    version: Literal[1]
    platform: str
    image: str
    probe: Sighting | None  # None if the operator says that it did not start.
    leftover: Sighting | None
    logs: tuple[Log, ...]


class NotDone(ConfigError):
    """The VM does not show that the step is done, so nothing is recorded."""


async def observe(
    at: Addresses, step: Step, earlier: Mapping[Step, Observation], gave_up: bool
) -> tuple[Sighting | None, Sighting | None, tuple[Log, ...]]:
    """Returns what the probe, the leftover container and the log say."""
    # Nothing secret is sent, and a VM's certificate is often its own.
    async with aclosing(PoolFetcher(secretvm.tls_context())) as fetcher:
        seen = await _sighting(fetcher, at.probe, steps.deployed_at(step))
        leftover = await _sighting(fetcher, at.leftover, "leftover")
        logs = [await _log(fetcher, url, steps.deployed_at(step)) for url in at.logs]
    if seen is None:
        if step not in steps.MAY_NOT_START:
            raise NotDone(f"the probe of step {step} does not answer at {at.probe}")
        if not gave_up:
            raise NotDone(
                f"the probe of step {step} does not answer at {at.probe}\n"
                "hint: if the VM has booted and five minutes change nothing, add --no-answer"
            )
    elif step is Step.START and leftover is None:
        raise NotDone(f"the second container does not answer at {at.leftover}")
    elif step in (Step.REBOOT, Step.UPDATE):
        if seen.boot in (each.probe.boot for each in earlier.values() if each.probe):
            raise NotDone("the VM has not rebooted since the last step")
    elif step is Step.ENV and not seen.canary:
        raise NotDone(f"the probe started without the variable {probe.CANARY}")
    return seen, leftover, tuple(log for log in logs if log)


async def _sighting(fetcher: Fetcher, url: str, step: str) -> Sighting | None:
    with suppress(NetworkError):
        answer = await fetcher.fetch(url, limit=secretvm.MAX_DOCUMENT, seconds=SECONDS)
        if answer.status == 200:
            seen = from_json(answer.body, Sighting, f"the answer of {url}")
            return seen if seen.step == step else None
    return None


async def _log(fetcher: Fetcher, url: str, step: str) -> Log | None:
    try:
        answer = await fetcher.fetch(url, limit=MAX_LOG, seconds=SECONDS)
    except NetworkError:
        return None
    except TooLarge:
        return Log(200, False, False, "")
    text = answer.body.decode(errors="replace")
    denials = re.findall(r"authorization denied by plugin.{0,200}", text)
    return Log(
        answer.status,
        steps.PROJECT in text,
        probe.output(step) in text,
        excerpt(denials[-1]) if denials else "",
    )
