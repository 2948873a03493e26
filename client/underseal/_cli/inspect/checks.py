"""The checks that saved and live evidence share."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from underseal._cli.inspect.expected import Expected
from underseal._cli.inspect.findings import Findings
from underseal_core.attestation import gpu_report, quote
from underseal_core.attestation.machine import Machine, Measurements, TdxMeasurements
from underseal_core.attestation.types import GpuToken, Quote, SimulatedRoots, SnpQuote
from underseal_core.dates import rfc3339
from underseal_core.errors import ConfigError, VerificationError
from underseal_core.protocol import boot_quote
from underseal_core.schema import digest
from underseal_core.workload.secretvm import matching
from underseal_core.workload.secretvm.images import TdxImage, describe


def state(found: Findings, hardware_id: str, report_data: bytes, measured: Measurements) -> None:
    if isinstance(measured, TdxMeasurements):
        found.claims |= {"platform": "tdx", **asdict(measured)}
    else:
        found.claims |= {"platform": "snp", "launch_digest": measured.launch_digest}
    found.claims |= {"hardware_id": hardware_id, "report_data": report_data.hex()}


def hardware(
    found: Findings, stapled: Quote, wanted: Expected, roots: SimulatedRoots | None
) -> Machine | None:
    with found.checking("hardware"):
        if isinstance(stapled, SnpQuote):
            from underseal_core.attestation import snp

            machine = snp.verify_saved(stapled, wanted.policy, roots, found.now)
        else:
            machine = quote.verify(stapled, wanted.policy, roots, found.now)
        found.signed = True
        found.passed("hardware", machine.summary)
        found.claims |= {"hardware_id": machine.hardware_id, "expires": rfc3339(machine.expires)}
        if isinstance(stapled, SnpQuote) and stapled.crl is None:
            found.skipped("revocation", "give AMD's revocation list (CRL) with --collateral")
        if isinstance(stapled, SnpQuote) and not wanted.policy.snp_floor:
            found.skipped("patch-level", "held to no floor; give an snp_floor with --policy")
        return machine
    return None


def workload(
    found: Findings,
    measured: Measurements,
    composes: Sequence[bytes],
    app_id: bytes,
    wanted: Expected,
) -> None:
    """Checks that the VM measured one of `composes`, which are the readings of one file."""
    is_tdx = isinstance(measured, TdxMeasurements)
    if not any(isinstance(image, TdxImage) == is_tdx for image in wanted.images):
        name = "TDX (tdx.csv)" if is_tdx else "SEV-SNP (sev.json)"
        raise ConfigError(f"--registry must be the registry for {name}")

    def match(compose: bytes) -> matching.Match:
        return matching.match_measurements(measured, wanted.images, digest(compose), app_id)

    results = ((compose, match(compose)) for compose in composes)
    compose, result = max(results, key=lambda each: each[1].image is not None)
    found.workload = result.result
    with found.checking("workload"):
        if result.image is None:
            for change, changed in as_before_an_editor(compose):
                if match(changed).image:
                    raise VerificationError(
                        "release",
                        f"the VM did not measure these exact bytes ({result.result}), "
                        f"but it did measure this compose file {change}",
                    )
        image = describe(matching.accept(result, "release"))
        found.claims |= {"image": image, "compose_sha256": digest(compose)}
        if result.app_id:
            found.claims["app_id"] = result.app_id.hex()
        whose = "this compose file" if wanted.compose is not None else "the compose file it serves"
        found.shown("workload", f"authentic_match: SecretVM's image {image} with {whose}")


def require_bound(gpu_document: bytes, report_data: bytes) -> None:
    if gpu_report.evidence_nonce(gpu_document) != boot_quote.gpu_nonce(report_data):
        raise VerificationError("gpu", "the GPUs signed another nonce than the quote's")


def gpu(found: Findings, token: GpuToken, nonce: bytes, roots: SimulatedRoots | None) -> None:
    from underseal_core.attestation import nvidia

    gpus = nvidia.verify(token, nonce, roots, found.now)
    found.signed = True
    found.passed("gpu", gpus.summary)


def as_before_an_editor(compose: bytes) -> Iterator[tuple[str, bytes]]:
    """Yields the file as it may have been before an editor saved it, only to explain a mismatch."""
    bare = compose.removeprefix(codecs.BOM_UTF8)
    yield "without its byte order mark", bare
    unix = bare.replace(b"\r\n", b"\n")
    yield "with LF line endings", unix
    yield "with CRLF line endings", unix.replace(b"\n", b"\r\n")
    yield "without a final newline", unix.rstrip(b"\n")
    yield "with one final newline", unix.rstrip(b"\n") + b"\n"
