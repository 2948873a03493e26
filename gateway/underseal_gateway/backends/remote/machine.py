"""A model server on another SecretVM: what is known of it, and the check before each prompt."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from underseal_core.errors import FormatError, NetworkError, Refusal
from underseal_core.protocol.evidence import BackendEvidence
from underseal_core.protocol.gateway_config import ModelConfig
from underseal_gateway.backends.failure import Failed, Failure
from underseal_gateway.backends.remote import listing
from underseal_gateway.backends.remote.attestation import Appraiser, Findings
from underseal_gateway.backends.remote.pinned import Pinned
from underseal_gateway.backends.single_flight import SingleFlight
from underseal_net.remote.secretvm import AttestServer, NotBound, body_of, key_of
from underseal_net.upstream.connection import IDLE_TIME

# After a failed attestation, prompts start no other for this long. The pause doubles each time.
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0
HEARTBEAT = 0.75 * IDLE_TIME  # Often enough to keep the connection to the attest server alive.


@dataclass
class AttestationResult:
    """What one full attestation found."""

    found: Findings = field(default_factory=dict)
    failure: Failure | None = None
    missing: dict[str, Failure] = field(default_factory=dict)  # By model.


class RemoteBackend:
    def __init__(
        self,
        models: Sequence[ModelConfig],
        appraiser: Appraiser,
        api_key: str | None,
        on_change: Callable[[], None],
        clock: Callable[[], float],
    ) -> None:
        self.models = models
        self._appraiser = appraiser
        self._api_key = api_key
        self._on_change = on_change
        self._clock = clock

        # What is stapled. It outlasts a passing failure, so that keys are not replaced for one.
        self.evidence: BackendEvidence | None = None
        self.offered: frozenset[str] = frozenset()
        self.expires = 0
        self._expiry: asyncio.TimerHandle | None = None

        self._upstream: Pinned | None = None
        self._missing: dict[str, Failure] = {}
        self._failure: Failure | None = Failure.PENDING  # Prompts pass only while this is None.
        self._pause = FIRST_PAUSE
        self._paused_until = 0.0
        self._checks = SingleFlight(self._check)
        self._attestations = SingleFlight(self._attest)

    async def verified(self, model: str) -> Pinned:
        upstream = await self._confirmed()
        if model in self._missing:
            raise self._missing[model].refusal()
        return upstream

    async def attest(self) -> AttestationResult:
        """Runs a full attestation, whatever the back-off."""
        return await self._attestations.fresh()

    async def watch(self) -> None:
        """Checks as a prompt would, so that a reboot or a recovery does not wait for one."""
        while True:
            await asyncio.sleep(HEARTBEAT)
            with suppress(Refusal):
                await self._confirmed()

    def close(self) -> None:
        self._checks.close()
        self._attestations.close()
        self._appraiser.disconnect()
        if self._upstream:
            self._upstream.retire()
        if self._expiry:
            self._expiry.cancel()

    async def _confirmed(self) -> Pinned:
        """Returns the connections once a fast verification that began after the call has passed."""
        if self._failure is Failure.PENDING:
            raise Failure.PENDING.refusal()
        failed_before = self._failure
        result = failed_before or await self._checks.fresh()
        if result is Failure.INTERCEPTED and not failed_before:
            raise result.refusal()
        # Twice, because an attestation under way may be of the boot that has just ended.
        for _ in range(2):
            if isinstance(result, Pinned):
                break
            await self._recover()
            result = await self._checks.fresh()
        if isinstance(result, Failure):
            raise result.refusal()
        return result

    async def _recover(self) -> None:
        if self._failure is None:  # Another prompt's attestation has passed meanwhile.
            return
        if self._clock() < self._paused_until and not self._attestations.busy:
            raise self._failure.refusal()
        if failure := (await self._attestations.join()).failure:
            raise failure.refusal()

    async def _check(self) -> Pinned | Failure:
        """Runs a fast verification: the quote and the certificate must be the attested ones."""
        upstream = self._upstream
        if self._failure or upstream is None:
            return self._failure or Failure.PENDING
        server = upstream.server
        failure = await _compare(server)
        if failure is None and self._clock() >= self.expires:
            failure = Failure.EXPIRED
        if failure is Failure.CHANGED:
            upstream.retire()
        if failure and upstream is self._upstream:  # Or else a newer boot has taken its place.
            self._fail(failure)
        return failure or (Failure.CHANGED if upstream.retired else self._failure or upstream)

    async def _attest(self) -> AttestationResult:
        outcome, rebooted = AttestationResult(), False
        try:
            server = await self._appraiser.connect(outcome.found)
            rebooted = self.evidence is not None and server.quote != self.evidence.boot_quote.raw
            if rebooted and self._upstream:
                self._upstream.retire()
                self._failure = Failure.CHANGED
            evidence, expires = await self._appraiser.appraise(server, outcome.found)
            upstream = self._upstream_for(server)
            outcome.missing = await listing.missing(upstream, self.models)
        except Failed as error:
            outcome.failure = error.failure
            self._paused_until = self._clock() + self._pause
            self._pause = min(2 * self._pause, LONGEST_PAUSE)
            self._fail(error.failure)
            if rebooted or error.failure.is_verdict or self._clock() >= self.expires:
                self._staple(None, frozenset())
        else:
            # A fast verification may have seen the next boot meanwhile.
            self._failure = Failure.CHANGED if upstream.retired else None
            self._missing, self.expires = outcome.missing, expires
            self._pause, self._paused_until = FIRST_PAUSE, 0.0
            self._staple(evidence, frozenset({m.name for m in self.models} - set(outcome.missing)))
        return outcome

    def _upstream_for(self, server: AttestServer) -> Pinned:
        """Returns the connections to this boot, which are kept while the quote stays the same."""
        current = self._upstream
        if current and not current.retired and current.server.quote == server.quote:
            current.server = server
            return current
        if current:
            current.retire()
        self._upstream = Pinned(server, self.models[0].api_url, self._api_key, self._confirmed)
        return self._upstream

    def _fail(self, failure: Failure) -> None:
        self._failure = failure
        if failure in (Failure.UNREACHABLE, Failure.INTERCEPTED):
            self._appraiser.disconnect()
        if failure.is_verdict and self._upstream:
            self._upstream.retire()

    def _staple(self, evidence: BackendEvidence | None, offered: frozenset[str]) -> None:
        before = self._stated()
        self.evidence, self.offered = evidence, offered
        if self._expiry:
            self._expiry.cancel()
        if evidence:
            # Clients refuse a whole node for one expired backend, so it goes on time.
            delay = self.expires - self._clock()
            self._expiry = asyncio.get_running_loop().call_later(delay, self._expire)
        if self._stated() != before:
            self._on_change()

    def _expire(self) -> None:
        self._failure = self._failure or Failure.EXPIRED
        self._staple(None, frozenset())

    def _stated(self) -> dict[str, bytes]:
        """The part of the gateway's statement that comes from this backend."""
        return dict.fromkeys(self.offered, self.evidence.boot_quote.raw) if self.evidence else {}


async def _compare(server: AttestServer) -> Failure | None:
    try:
        answer = await server.origin.get("/cpu")
        if body_of(answer, "/cpu") != server.cpu.body:
            return Failure.CHANGED
        if answer.certificate == server.cpu.certificate:
            return None
        return Failure.RENEWED if key_of(answer.certificate) == server.key else Failure.INTERCEPTED
    except NotBound:
        return Failure.INTERCEPTED
    except (NetworkError, FormatError):
        return Failure.UNREACHABLE
