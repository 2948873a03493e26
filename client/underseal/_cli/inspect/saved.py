"""Verifies saved evidence, offline."""

from underseal._cli.inspect import checks, dstack
from underseal._cli.inspect.expected import Expected
from underseal._cli.inspect.findings import Findings
from underseal._cli.inspect.reading import Inputs, Part, PartKind, at_most_one
from underseal_core.attestation import gpu_report, pki, snp_report
from underseal_core.attestation.machine import Measurements, TdxMeasurements
from underseal_core.attestation.types import SimulatedRoots, SnpQuote, TdxQuote
from underseal_core.attestation.untrusted import parsing
from underseal_core.errors import ConfigError
from underseal_core.protocol import boot_quote
from underseal_core.workload.secretvm import matching

_NOT_FRESH = "saved evidence does not show when it was made, or who holds it"


def verify(
    inputs: Inputs, wanted: Expected, now: int, roots: SimulatedRoots | None = None
) -> Findings:
    found = Findings(now)
    if quote := inputs.take(PartKind.TDX, PartKind.SNP):
        report_data, measured = _machine(found, quote, inputs, wanted, roots)
        if isinstance(measured, TdxMeasurements) and (log := inputs.take(PartKind.DSTACK_LOG)):
            if wanted.images or wanted.app_id:
                raise ConfigError("--registry and --app-id are only for a SecretVM, not for dstack")
            dstack.boot(found, measured, dstack.read_log(log.data), wanted.compose)
            found.skipped("freshness", _NOT_FRESH)
        else:
            _secretvm(found, measured, wanted)
            found.skipped("freshness", _NOT_FRESH)
            _gpus(found, report_data, inputs, roots)
    elif wanted != Expected():
        raise ConfigError("--compose, --registry and --policy need a quote or an SEV-SNP report")
    else:
        _gpus(found, None, inputs, roots)
    inputs.require_all_taken()
    return found


def _machine(
    found: Findings, quote: Part, inputs: Inputs, wanted: Expected, roots: SimulatedRoots | None
) -> tuple[bytes, Measurements]:
    """Checks the quote, and returns its reportData and measurements."""
    stapled: TdxQuote | SnpQuote | None
    if quote.kind is PartKind.TDX:
        from underseal_core.attestation import tdx

        claimed = tdx.parse(quote.data)
        view: tdx.UnverifiedQuote | snp_report.UnverifiedReport = claimed
        collateral = inputs.take(PartKind.INTEL_COLLATERAL)
        stapled = TdxQuote(quote.data, collateral.data.decode()) if collateral else None
        needed = f"Intel's collateral JSON for FMSPC {claimed.fmspc}"
    else:
        if wanted.app_id:
            raise ConfigError("--app-id is only for a TDX quote: SEV-SNP measures no app id")
        view = snp_report.parse(quote.data)
        stapled = _staple_snp(quote.data, inputs)
        needed = "the chip's VCEK and AMD's chain (ASK and ARK)"

    checks.state(found, view.hardware_id, view.report_data, view.measurements)
    if stapled is None:
        with found.checking("hardware"):
            if isinstance(view, snp_report.UnverifiedReport):
                view.require_vcek()  # Otherwise no collateral would help.
            hint = f"give {needed} with --collateral"
            found.lacks("hardware", f"no vendor signature is verified; {hint}")
    else:
        checks.hardware(found, stapled, wanted, roots)
    return view.report_data, view.measurements


def _secretvm(found: Findings, measured: Measurements, wanted: Expected) -> None:
    wanted.require_registry()
    if wanted.compose is not None:
        composes = matching.compose_candidates(wanted.compose)
        checks.workload(found, measured, composes, wanted.app_id, wanted)
    elif wanted.images:
        raise ConfigError("--registry needs --compose, the compose file that the VM should run")
    else:
        found.skipped("workload", "give --compose and --registry to learn what the VM runs")


def _staple_snp(raw: bytes, inputs: Inputs) -> SnpQuote | None:
    """Sorts certificates by what they are, so that their order and files do not matter."""
    crl = inputs.take(PartKind.CRL)
    roles: dict[str, list[Part]] = {"a VCEK": [], "an ASK": [], "an ARK": []}
    for part in inputs.take_all(PartKind.CERTIFICATE):
        with parsing(f"{part.path}: the certificate"):
            certificate = pki.load(part.data, "the certificate")
            is_root = certificate.parsed.subject == certificate.parsed.issuer
        roles["an ARK" if is_root else "an ASK" if certificate.is_ca else "a VCEK"].append(part)
    vcek, ask, ark = (at_most_one(parts, role) for role, parts in roles.items())
    if not (vcek and ask and ark):
        return None
    return SnpQuote(raw, vcek.data, ask.data, ark.data, crl.data if crl else None)


def _gpus(
    found: Findings, report_data: bytes | None, inputs: Inputs, roots: SimulatedRoots | None
) -> None:
    """Checks the GPUs' evidence, and that the quote, document and token have the same nonce."""
    nonce = None
    if document := inputs.take(PartKind.GPU_DOCUMENT):
        with found.checking("gpu-report"):
            signed = gpu_report.evidence_nonce(document.data)
            found.claims["gpu_nonce"] = signed.hex()
            reports = gpu_report.parse(document.data).evidence_list
            for report in reports:
                gpu_report.verify(report, found.now)
            if report_data is not None:
                checks.require_bound(document.data, report_data)
            nonce = signed
            whose = "the nonce" if report_data is None else "the quote's nonce"
            found.passed("gpu-report", f"{len(reports)} x genuine NVIDIA GPU signed {whose}")

    response = inputs.take(PartKind.NRAS)
    if response is None:
        detail = "only NVIDIA can judge a GPU; give its NRAS response and JWKS with --collateral"
        if report_data is None:
            found.lacks("gpu", detail)
        elif boot_quote.has_gpu(report_data):
            found.skipped("gpu", detail)
        return

    from underseal_core.attestation import nvidia

    claimed = nvidia.claimed_nonce(response.data)
    found.claims["gpu_nonce"] = claimed.hex()
    if jwks := inputs.take(PartKind.JWKS):
        with found.checking("gpu"):
            if report_data is not None:
                nonce = boot_quote.gpu_nonce(report_data)
            token = nvidia.token_from(response.data, jwks.data)
            checks.gpu(found, token, claimed if nonce is None else nonce, roots)
    else:
        found.lacks("gpu", "NVIDIA's signature is not verified; give its JWKS with --collateral")
    if report_data is None:
        found.skipped("binding", "give the VM's quote too, to learn whose nonce this is")
