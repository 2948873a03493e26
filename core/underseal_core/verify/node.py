"""The client's checks on a node's evidence, numbered as in docs/protocol.md.

    appraise   1 hardware, 2 freshness, 3 key, 6 log    need only the evidence
    (History)  7 consistency                            needs state, and picks the manifest
    admit      4 release, 5 node, 8 backend, 9 gpu, 10 model

Each check raises `VerificationError` or tells `passed` in plain words what it found.
"""

from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO

from underseal_core import bhttp, dates
from underseal_core.attestation import quote
from underseal_core.attestation.machine import Machine
from underseal_core.attestation.untrusted import checking
from underseal_core.cover import padding
from underseal_core.errors import Check, VerificationError
from underseal_core.ohttp import hpke, keyconfig
from underseal_core.ohttp.exchange import ClientRequest, ClientResponse
from underseal_core.ohttp.framing import MAX_CHUNK
from underseal_core.ohttp.keyconfig import KeyConfig
from underseal_core.protocol import boot_quote, challenge
from underseal_core.protocol.constants import AUTHORITY, LOG_PREFIX
from underseal_core.protocol.evidence import Evidence, NonceProof, Statement, statement_binding
from underseal_core.protocol.manifest import Manifest, Model, Node, Release, roster_path
from underseal_core.protocol.service import Service
from underseal_core.schema import digest, from_json
from underseal_core.tlog import merkle
from underseal_core.verify import backend, log, witnesses
from underseal_core.verify.log import Head
from underseal_core.verify.trust import Reliance, Trust, operator_could
from underseal_core.workload import kind_of

Passed = Callable[[Check, str], None]
_Rely = Callable[[str, Check], None]

MAX_EVIDENCE_AGE = 3600  # By the client's clock, whatever expiry a node claims.

_FROM_THE_VERIFIER = object()
_REMOTE = (
    "the model runs on a SecretVM of its own, whose operator could run other software there, and "
    "could learn of an answer from its sizes and times on the way to the gateway"
)


@dataclass(frozen=True)
class Appraisal:
    """Fresh evidence of genuine hardware, running software that is not yet identified."""

    evidence: Evidence
    machine: Machine
    statement: Statement
    key: KeyConfig
    head: Head
    trust: Trust
    trusted: tuple[Reliance, ...]


class VerifiedNode:
    """A node that passed every check. Nothing else can seal a prompt."""

    def __init__(
        self,
        token: object,
        name: str,
        appraisal: Appraisal,
        newest: Head,
        release: Release,
        models: dict[str, Model],
        expires: int,
        trusted: tuple[Reliance, ...] = (),
    ) -> None:
        if token is not _FROM_THE_VERIFIER:
            raise TypeError("only the verifier makes a VerifiedNode")
        self.name = name
        self.hardware_id = appraisal.machine.hardware_id
        self.head = newest
        self.release = release
        self.models = models
        self.expires = expires
        self.trusted = trusted
        self.run = appraisal.statement.run
        self._statement = appraisal.statement
        self._key = appraisal.key

    @property
    def public_key(self) -> bytes:
        return self._key.public_key

    def seal(
        self, method: str, path: str, fields: bhttp.Fields, *content: bytes | memoryview
    ) -> tuple[bytes, ClientResponse]:
        """Pads a request and seals it to the attested key, as chunked OHTTP."""
        return _seal(self._key, method, path, fields, *content)

    def holds_keys_of(self, earlier: "VerifiedNode") -> bool:
        """Whether a request sealed for `earlier` could still be opened."""
        keys = earlier._statement.keys
        return keys == self._statement.keys or digest(keys) in self._statement.retiring


def appraise(
    evidence: Evidence, nonce: bytes, service: Service, now: int, passed: Passed, trust: Trust
) -> Appraisal:
    """Runs the checks that need only the evidence."""
    # 1.
    trust.require_hardware(service)
    with checking("hardware"):
        machine = quote.verify(evidence.quote, service.hardware, service.simulated, now)
    trusted = []
    if machine.platform == "tdx" and (could := operator_could(service.hardware)):
        trusted.append(trust.rely(service, "operator", could, "hardware"))
    passed("hardware", machine.summary)

    # 2.
    with checking("freshness"):
        _require_nonce(nonce, evidence.nonce, machine)

    # 3. Nothing in the statement is read, its expiry included, before the quote vouches for it.
    with checking("key"):
        if statement_binding(evidence.statement) != machine.report_data[:32]:
            raise VerificationError("key", "the keys on offer are not those that the quote binds")
        statement = from_json(evidence.statement, Statement, "the statement")
        key = _choose_key(statement)
    dates.require_current("the node's keys", 0, statement.expires, "freshness", now)
    passed("freshness", "the quote was made just now: it answers this client's random challenge")
    kind = "post-quantum X-Wing" if key.kem_id == hpke.XWING else "classical"
    passed("key", f"the quote binds the {kind} key that prompts are sealed to")

    # 6.
    head = log.verify(evidence.log, service.log, now)
    if could := witnesses.publisher_could(service.log, trust.witnesses):
        trusted.append(trust.rely(service, "publisher", could, "log"))
    passed("log", head.summary)
    return Appraisal(evidence, machine, statement, key, head, trust, tuple(trusted))


def admit(
    name: str, appraisal: Appraisal, newest: Head, service: Service, now: int, passed: Passed
) -> VerifiedNode:
    """Runs the checks that need a manifest: that of the newest head that the client has seen."""
    trusted = list(appraisal.trusted)

    def rely(could: str, check: Check) -> None:
        trusted.append(appraisal.trust.rely(service, "operator", could, check))

    # 4.
    release = _release(appraisal, newest.manifest, now, passed, rely)

    # 5. The name counts too, or a relay could answer for every node with one machine.
    if newest.lacks_roster:
        raise VerificationError("node", "the roster that the manifest names has not come")
    listing = next((node for node in newest.roster if node.name == name), None)
    if listing is None or listing.hardware_id != appraisal.machine.hardware_id:
        raise VerificationError("node", f"the publisher does not list this machine as {name}")
    passed("node", f"the publisher lists this machine ({appraisal.machine.hardware_id[:16]}…)")

    # 8 and 9.
    listed = {model.name: model for model in release.models}
    models = {model: listed[model] for model in appraisal.statement.models if model in listed}
    expiries = [
        now + MAX_EVIDENCE_AGE,
        release.expires,
        appraisal.statement.expires,
        appraisal.machine.expires,
        appraisal.head.expires,
        *_backends_and_gpus(appraisal, release, listing, models, service, now, passed, rely),
    ]

    # 10.
    if len(models) < len(set(appraisal.statement.models)):
        raise VerificationError("model", "the node offers a model that its release does not list")
    if not models:
        raise VerificationError("model", "the node has no verified model server at the moment")
    # Nodes are drawn by what the roster says, so one that served more would get over its share.
    models = {model: entry for model, entry in models.items() if listing.serves(model)}
    if not models:
        raise VerificationError("model", "the node offers no model that the roster lists for it")
    passed("model", "; ".join(map(_describe, models.values())))
    return VerifiedNode(
        _FROM_THE_VERIFIER, name, appraisal, newest, release, models, min(expiries), tuple(trusted)
    )


def ask_for_roster(
    appraisal: Appraisal, newest: Head, service: Service, now: int
) -> tuple[bytes, ClientResponse]:
    """Seals the request for `newest`'s roster, to a node that passes check 4. Check 5 needs it."""

    def rely(could: str, check: Check) -> None:
        appraisal.trust.rely(service, "operator", could, check)

    _release(appraisal, newest.manifest, now, lambda *_: None, rely)
    return _seal(appraisal.key, "GET", LOG_PREFIX + roster_path(newest.roster_sha256), (), b"")


def _seal(
    key: KeyConfig, method: str, path: str, fields: bhttp.Fields, *content: bytes | memoryview
) -> tuple[bytes, ClientResponse]:
    head = bhttp.RequestHead(method, "https", AUTHORITY, path, fields)
    request = ClientRequest(key, chunked=True)
    sealed = BytesIO()
    # A few whole chunks at a time, so that a large request's plaintext is never copied whole.
    for window, last in padding.windows(bhttp.parts(head, *content), 4 * MAX_CHUNK):
        sealed.write(request.seal(window, final=last))
    return sealed.getvalue(), request.response()


def _require_nonce(nonce: bytes, proof: NonceProof, machine: Machine) -> None:
    root = merkle.root_from_inclusion(merkle.leaf_hash(nonce), proof.index, proof.size, proof.path)
    if root != machine.report_data[32:]:
        raise VerificationError("freshness", "the quote does not answer this client's challenge")


def _choose_key(statement: Statement) -> KeyConfig:
    keys = keyconfig.decode_list(statement.keys)
    if not keys or any(key.public_key == challenge.KEY.config.public_key for key in keys):
        raise VerificationError("key", "the statement has no usable key, or the public one")
    # A relay can record today what it hopes to open later.
    return max(keys, key=lambda key: key.kem_id == hpke.XWING)


def _release(
    appraisal: Appraisal, manifest: Manifest, now: int, passed: Passed, rely: _Rely
) -> Release:
    machine, boot = appraisal.machine, appraisal.evidence.boot
    matching = [r for r in manifest.releases if kind_of(r).matches(machine, r, boot)]
    if not matching:
        raise VerificationError(
            "release", "the node runs software that was never published, or has been withdrawn"
        )
    release = max(matching, key=lambda release: release.expires)
    kind = kind_of(release)
    image = kind.accept(machine, release, boot)
    dates.require_current(f"release {release.name}", 0, release.expires, "release", now)
    if kind.operator_could:
        rely(kind.operator_could, "release")
    passed(
        "release",
        f"the node runs the published release {release.name} "
        f"(compose file {release.compose_sha256[:16]}…, {kind.title} {kind.describe(image)})",
    )
    return release


def _backends_and_gpus(
    appraisal: Appraisal,
    release: Release,
    listing: Node,
    models: dict[str, Model],
    service: Service,
    now: int,
    passed: Passed,
    rely: _Rely,
) -> list[int]:
    """Runs checks 8 and 9, and returns when each piece of their evidence expires."""
    expiries, gpus, remote = [], [], []
    for model in models.values():
        if model.backend is None:
            continue
        stapled = appraisal.evidence.backends.get(model.name)
        vouched = appraisal.statement.backends.get(model.name)
        if stapled is None or digest(stapled.boot_quote.raw) != vouched:
            raise VerificationError(
                "backend", f"the evidence for {model.name} is not of the machine that serves it"
            )
        found = backend.verify(stapled, model.backend, service.hardware, service.simulated, now)
        if found.machine.hardware_id not in listing.backends:
            raise VerificationError(
                "backend",
                f"the publisher does not list the machine behind {model.name} "
                f"({found.machine.hardware_id[:16]}…) as a backend of {listing.name}",
            )
        expiries.append(found.expires)
        remote.append(model.name)
        if found.gpus:
            gpus.append(f"{model.name}: {found.gpus.summary}")
    if remote:
        rely(_REMOTE, "backend")
    passed(
        "backend",
        f"the machine behind {', '.join(remote)} is listed and runs the published software; its "
        "quote dates from its boot, and the gateway checks before each prompt that it still holds"
        if remote
        else "the model runs inside the same measured machine",
    )

    if release.gpu:
        with checking("gpu"):
            summary, expires = _own_gpus(appraisal, service, now)
        expiries.append(expires)
        gpus.append(summary)
    passed("gpu", "; ".join(gpus) or "the release uses no GPU")
    return expiries


def _own_gpus(appraisal: Appraisal, service: Service, now: int) -> tuple[str, int]:
    from underseal_core.attestation import nvidia  # Slow to import, and most calls need none.

    stapled, fresh = appraisal.evidence.gpu, appraisal.machine
    if stapled is None or digest(stapled.boot_quote.raw) != appraisal.statement.boot_quote:
        raise VerificationError("gpu", "the release uses a GPU, but the node vouches for none")
    boot = quote.verify(stapled.boot_quote, service.hardware, service.simulated, now)
    if (boot.hardware_id, boot.measurements) != (fresh.hardware_id, fresh.measurements):
        raise VerificationError("gpu", "the GPU is bound to another machine")
    nonce = boot_quote.gpu_nonce(boot.report_data)
    gpus = nvidia.verify(stapled.token, nonce, service.simulated, now)
    return gpus.summary, min(boot.expires, gpus.expires)


def _describe(model: Model) -> str:
    pinned = model.backend is None or model.backend.pins_weights
    weights = f"weights {model.weights_sha256[:16]}…" if pinned else "name only"
    cache = ", prompt cache shared between users" if model.shared_cache else ""
    return f"the release lists {model.name} ({weights}{cache})"
