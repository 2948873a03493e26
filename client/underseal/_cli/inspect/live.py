"""Attests a running SecretVM, with collateral fetched from the vendors."""

import time
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager
from urllib.parse import urlsplit

from underseal._cli.inspect import checks
from underseal._cli.inspect.expected import Expected
from underseal._cli.inspect.findings import Findings
from underseal_core.attestation import quote
from underseal_core.attestation.machine import Machine
from underseal_core.attestation.types import SimulatedRoots
from underseal_core.errors import ConfigError, FormatError, NetworkError
from underseal_core.protocol import boot_quote
from underseal_core.urls import host_of
from underseal_core.workload.secretvm import matching
from underseal_net.httpx_fetcher import HttpxFetcher
from underseal_net.remote.secretvm import PORTS, AttestServer, Origin, tls_context
from underseal_net.remote.vendors import Vendors, VendorUrls


async def attest(
    url: str,
    wanted: Expected,
    urls: VendorUrls | None = None,
    roots: SimulatedRoots | None = None,
    ports: Sequence[int] = PORTS,
) -> Findings:
    wanted.require_registry()
    found = Findings(int(time.time()))
    async with (
        aclosing(HttpxFetcher(tls_context())) as fetcher,
        aclosing(Vendors(HttpxFetcher(), urls or VendorUrls())) as vendors,
    ):
        with found.checking("tls"):
            server = await _connect(_origins(url, ports), fetcher)
            view = quote.parse(server.quote)
            checks.state(found, view.hardware_id, view.report_data, view.measurements)
            machine = None
            with _fetching(found, "hardware"), found.checking("hardware"):
                stapled = await vendors.staple(server.quote)
                found.now = int(time.time())  # What a vendor just signed is not valid any earlier.
                machine = checks.hardware(found, stapled, wanted, roots)
            if machine is not None:
                with _fetching(found, "workload"):
                    await _workload(found, server, machine, wanted)
                with _fetching(found, "gpu"):
                    await _gpu(found, server, machine, vendors, roots)
                bound = "key" if server.binding == "spki" else "certificate"
                found.passed("tls", f"the server holds the TLS {bound} that the quote binds")
    return found


@contextmanager
def _fetching(found: Findings, check: str) -> Iterator[None]:
    """Records a document that does not come. That rules out a pass, but the other checks go on."""
    try:
        yield
    except (NetworkError, FormatError) as error:
        found.lacks(check, str(error))


def _origins(url: str, ports: Sequence[int]) -> list[str]:
    host_of(url, "the SecretVM's address")
    parts = urlsplit(url)
    if parts.scheme != "https":
        raise ConfigError("a SecretVM's address must start with https://")
    origin = f"https://{parts.netloc.removesuffix(':')}"
    return [origin] if parts.port else [f"{origin}:{port}" for port in ports]


async def _connect(origins: list[str], fetcher: HttpxFetcher) -> AttestServer:
    problems = []
    for origin in origins:
        try:
            return await AttestServer.connect(Origin(origin, fetcher))
        except (NetworkError, FormatError) as error:
            problems.append(f"{origin}: {error}")
    raise NetworkError("; ".join(problems))


async def _workload(
    found: Findings, server: AttestServer, machine: Machine, wanted: Expected
) -> None:
    if not wanted.images:
        found.skipped("workload", "give --registry to learn what the VM runs")
        return
    app_id = await server.app_id() if machine.platform == "tdx" else b""
    if wanted.compose is None:
        composes = await server.compose_candidates()
        found.skipped("approval", "a VM may serve any compose file; give yours with --compose")
    else:
        composes = matching.compose_candidates(wanted.compose)
    checks.workload(found, machine.measurements, composes, app_id, wanted)


async def _gpu(
    found: Findings,
    server: AttestServer,
    machine: Machine,
    vendors: Vendors,
    roots: SimulatedRoots | None,
) -> None:
    if not boot_quote.has_gpu(machine.report_data):
        found.skipped("gpu", "the quote binds no GPU")
        return
    with found.checking("gpu"):
        nonce = boot_quote.gpu_nonce(machine.report_data)
        document = await server.gpu()
        checks.require_bound(document, machine.report_data)
        token = await vendors.gpu_token(document)
        found.now = int(time.time())
        checks.gpu(found, token, nonce, roots)
