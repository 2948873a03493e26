"""`underseal-gateway probe` runs in the VM, and tells anyone what it sees there.

It holds no secret, and reads no request. Its one quote is over bytes that no caller chooses.
"""

import os
import secrets
import socket
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from aiohttp import web

from underseal_core.attestation import quote
from underseal_core.errors import Error, StateError
from underseal_core.protocol.gateway_config import HardwareConfig
from underseal_core.schema import Label, Record, to_json
from underseal_gateway.commands import weights
from underseal_gateway.evidence import attester
from underseal_gateway.evidence.quoter import Quoter
from underseal_net import server
from underseal_net.storage import files

PORT = 8000
MARKS = Path("/var/lib/underseal")  # A volume. Each start leaves an empty file there.
CANARY = "UNDERSEAL_PROBE"  # Set in `.env`, it shows that the operator's variables came.


class Attested(Record):
    raw: bytes  # The quote, or empty if none came.
    ok: bool
    detail: str


class Sighting(Record):
    """What one start of the probe saw."""

    version: Literal[1]
    step: Label
    boot: Label  # The kernel's id of this boot.
    container: Label
    marks: Annotated[tuple[Label, ...], msgspec.Meta(max_length=100)]  # Each is `mark(...)`.
    canary: bool
    attested: Attested | None


def mark(step: str, boot: str) -> str:
    return f"{step}.{boot}"


def output(step: str) -> str:
    """The line that the probe prints. No compose file holds it, so a log has it only from here."""
    return f"underseal-probe-output-{step}"


async def serve(step: str, hardware: HardwareConfig | None) -> None:
    platform = attester.real_platform(hardware) if hardware else None
    boot = weights.BOOT_ID.read_text().strip()
    sighting = await look(step, platform, MARKS, boot, socket.gethostname(), os.environ)
    async with server.serve(handler(sighting), f"0.0.0.0:{PORT}", drain_time=0):
        await server.terminated()


async def look(
    step: str,
    platform: attester.Platform | None,
    volume: Path,
    boot: str,
    container: str,
    environment: Mapping[str, str],
) -> Sighting:
    for stream in (sys.stdout, sys.stderr):
        print(output(step), file=stream, flush=True)
    try:
        files.write_atomically(volume / mark(step, boot), b"")  # A reboot may be a hard reset.
        oldest_first = sorted(volume.glob("*.*"), key=lambda path: path.stat().st_mtime)
    except OSError as error:
        raise StateError(f"cannot read {volume}: {error.strerror}") from None
    marks = tuple(path.name for path in oldest_first[:100])
    attested = await _attest(platform) if platform else None
    return Sighting(1, step, boot, container, marks, CANARY in environment, attested)


def handler(sighting: Sighting) -> server.Handler:
    body = to_json(sighting)

    async def answer(_: web.BaseRequest) -> web.StreamResponse:
        return web.Response(body=body, content_type="application/json")

    return answer


async def _attest(platform: attester.Platform) -> Attested:
    """Takes a quote and verifies it here, which also shows that the VM reaches the vendor."""
    raw = b""
    try:
        raw = await Quoter(platform.provider).quote(b"probe", secrets.token_bytes(32))
        stapled = await attester.retry_if_throttled(lambda: platform.vendors.staple(raw))
        machine = quote.verify(stapled, attester.ANY_PATCH_LEVEL, platform.roots, int(time.time()))
    except Error as error:
        return Attested(raw, False, str(error))
    finally:
        await platform.vendors.aclose()
    return Attested(raw, True, machine.summary)
