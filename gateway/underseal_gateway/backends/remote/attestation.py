"""Full attestation of a remote machine: binding, hardware, workload, GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import urlsplit

from underseal_core.attestation import nvidia, quote
from underseal_core.attestation.types import GpuToken, Policy, TdxQuote
from underseal_core.errors import FormatError, NetworkError
from underseal_core.protocol import boot_quote
from underseal_core.protocol.evidence import BackendEvidence
from underseal_core.protocol.gateway_config import ModelConfig
from underseal_core.schema import digest
from underseal_core.verify import backend
from underseal_core.workload.secretvm import matching
from underseal_core.workload.secretvm.images import TdxImage
from underseal_gateway.backends.failure import Failed, Failure
from underseal_gateway.evidence.attester import Platform
from underseal_net.remote.secretvm import AttestServer, NotBound, Origin, tls_context
from underseal_net.upstream.fetcher import PoolFetcher

Findings = dict[str, str]  # What an attestation has established so far, by its status field.


@contextmanager
def step(failure: Failure, unreachable: Failure = Failure.UNREACHABLE) -> Iterator[None]:
    try:
        yield
    except NotBound:
        raise Failed(Failure.INTERCEPTED) from None
    except NetworkError:
        raise Failed(unreachable) from None
    except Exception:  # Whatever a parser makes of a backend's bytes, the gateway lives on.
        raise Failed(failure) from None


class Appraiser:
    def __init__(
        self,
        model: ModelConfig,
        ports: Sequence[int],
        platform: Platform,
        policy: Policy,
        clock: Callable[[], float],
    ) -> None:
        assert model.backend is not None
        self._expected = model.backend
        self._platform = platform
        self._policy = policy
        self._clock = clock
        host = urlsplit(model.api_url).hostname or ""
        host = f"[{host}]" if ":" in host else host
        ports = [model.attest_port] if model.attest_port else ports
        # These are not pinned, since a rebooted backend brings a new key. They carry no secret.
        self._fetchers = {f"https://{host}:{port}": PoolFetcher(tls_context()) for port in ports}

    def disconnect(self) -> None:
        """Drops the kept connections, which after a failure may be dead or an interceptor's."""
        for fetcher in self._fetchers.values():
            fetcher.disconnect()

    async def connect(self, found: Findings) -> AttestServer:
        """Connects to the first port that serves a quote."""
        for url, fetcher in self._fetchers.items():
            with step(Failure.UNREACHABLE):
                try:
                    server = await AttestServer.connect(Origin(url, fetcher))
                except (NetworkError, FormatError):
                    fetcher.disconnect()
                    continue
            # A filtered port costs a whole timeout, so the one that answered goes first next time.
            self._fetchers = {url: fetcher} | self._fetchers
            found |= {"attestationUrl": url, "tlsBindingKind": server.binding}
            return server
        raise Failed(Failure.UNREACHABLE)

    async def appraise(self, server: AttestServer, found: Findings) -> tuple[BackendEvidence, int]:
        """Checks hardware, workload and GPU. Returns the evidence to staple, and its expiry."""
        expected, policy, roots = self._expected, self._policy, self._platform.roots

        with step(Failure.HARDWARE, Failure.NO_COLLATERAL):
            stapled = await self._platform.vendors.staple(server.quote)
            machine = quote.verify(stapled, policy, roots, int(self._clock()))
        found["teeType"] = "TDX" if isinstance(stapled, TdxQuote) else "SEV"

        with step(Failure.WORKLOAD):
            app_id = await server.app_id() if isinstance(stapled, TdxQuote) else b""
            workload = (machine, expected.images, expected.compose_sha256, app_id)
            found["workloadStatus"] = matching.match(*workload).result
            image = matching.require(*workload, "backend")
            served = await server.compose_candidates()
        if expected.compose_sha256 not in map(digest, served):
            found["workloadStatus"] = "authentic_mismatch"
            raise Failed(Failure.WORKLOAD)
        found["dockerComposeHash"] = expected.compose_sha256
        found["artifactsVersion"] = image.artifacts_ver
        if isinstance(image, TdxImage):
            found["vmTemplateName"] = image.template_name

        needs_gpu = backend.needs_gpu(expected, machine)
        token = await self._gpu_token(server, machine.report_data) if needs_gpu else None

        # The steps above name the fault and spare the vendors. This one is what clients run.
        evidence = BackendEvidence(stapled, app_id, token)
        with step(Failure.GPU if needs_gpu else Failure.HARDWARE):
            verified = backend.verify(evidence, expected, policy, roots, int(self._clock()))
        return evidence, verified.expires

    async def _gpu_token(self, server: AttestServer, report_data: bytes) -> GpuToken:
        with step(Failure.GPU):
            nonce = boot_quote.gpu_nonce(report_data)
            document = await server.gpu()
            signed = nvidia.evidence_nonce(document)
        if signed != nonce:
            raise Failed(Failure.GPU)
        with step(Failure.GPU, Failure.NO_NRAS):
            return await self._platform.vendors.gpu_token(document)
