"""Each check against evidence that is wrong in just that way. The sandbox's faults test more."""

import dataclasses
import os
import random
import time
import zlib
from typing import get_args

import pytest
from msgspec.structs import replace

from support.service import Standard
from underseal_core.attestation import nvidia, tdx
from underseal_core.attestation.types import Policy, TdxStatus
from underseal_core.dates import rfc3339
from underseal_core.errors import FormatError, VerificationError
from underseal_core.ohttp import hpke, keyconfig
from underseal_core.protocol import challenge, parcel
from underseal_core.protocol.evidence import GpuEvidence, NonceProof, Statement, statement_binding
from underseal_core.protocol.manifest import Node
from underseal_core.schema import digest, from_json, to_json
from underseal_core.tlog import merkle
from underseal_core.verify import node as verifier
from underseal_core.verify.trust import Trust
from underseal_core.workload import KINDS
from underseal_sandbox import Sandbox, prepare
from underseal_sandbox.hardware import image


class Case:
    """A node's evidence, and the means to have its hardware vouch for another statement."""

    def __init__(self, sandbox):
        self.service = sandbox.publisher.service()
        self.manifest = sandbox.publisher.manifest()
        self.plan, self.factory = sandbox.plan, prepare.factory_of(sandbox.plan)
        self.nonce, self.now = os.urandom(32), int(time.time())
        self.evidence = Standard(sandbox).evidence(self.nonce)
        self.statement = from_json(self.evidence.statement, Statement, "it")

    def quote(self, report_data, chip="node-1", **vm):
        raw = prepare.node_vm(self.plan, self.factory, chip, **vm).quote(report_data)
        return self.factory.staple(raw, self.now)

    def restate(self, **changes):
        statement = to_json(replace(self.statement, **changes))
        quote = self.quote(statement_binding(statement) + merkle.leaf_hash(self.nonce))
        self.evidence = replace(self.evidence, statement=statement, quote=quote)

    def release(self, **changes):
        release = replace(self.manifest.releases[0], **changes)
        self.manifest = replace(self.manifest, releases=(release,))

    def distrust(self, party):
        """Has the client treat the party as it would on real hardware."""
        roots = replace(self.service.simulated, untrusted=(party,))
        self.service = replace(self.service, simulated=roots)

    def verify(self, data=None, name="node-1", allow_simulated=False, trust=()):
        self.passed = passed = {}
        evidence, _ = parcel.unpack(data or parcel.pack(self.evidence), {})
        appraisal = verifier.appraise(
            evidence,
            self.nonce,
            self.service,
            self.now,
            passed.__setitem__,
            Trust(allow_simulated, frozenset(trust)),
        )
        newest = dataclasses.replace(appraisal.head, manifest=self.manifest)
        return verifier.admit(name, appraisal, newest, self.service, self.now, passed.__setitem__)

    def fails(self, check, match=None, **arguments):
        with pytest.raises(VerificationError, match=match) as caught:
            self.verify(**arguments)
        assert caught.value.check == check
        assert check not in self.passed


@pytest.fixture
def case(shared):
    return Case(shared)


@pytest.fixture(scope="module")
def remote_sandbox():
    with Sandbox(remote_backend=True) as sandbox:
        yield sandbox


@pytest.fixture
def remote(remote_sandbox):
    return Case(remote_sandbox)


def test_honest_evidence_passes_and_prompts_are_sealed_with_x_wing(case):
    case.restate()
    sealed, _ = case.verify().seal("POST", "/v1/chat/completions", (), b"{}")
    assert int.from_bytes(sealed[1:3]) == hpke.XWING
    assert len(case.passed) == 9  # All but `consistency`, which needs the client's state.


def test_only_the_verifier_makes_a_verified_node():
    with pytest.raises(TypeError, match="only the verifier"):
        verifier.VerifiedNode(object(), "node-1", None, None, None, {}, 0)


def test_simulated_hardware_needs_its_root_named_and_loopback_or_consent(case):
    case.service = replace(case.service, relay="https://relay.example")
    case.fails("hardware", "allow_simulated")
    assert case.verify(allow_simulated=True).name == "node-1"
    case.service = replace(case.service, simulated=None)
    case.fails("hardware", allow_simulated=True)


@pytest.mark.parametrize("proof", [NonceProof(1, 1, ()), NonceProof(0, 2, (b"short",))])
def test_a_proof_that_does_not_fit_is_not_fresh(case, proof):
    case.evidence = replace(case.evidence, nonce=proof)
    case.fails("freshness")


def test_an_expired_statement_is_not_fresh(case):
    case.restate(expires=case.now)
    case.fails("freshness", r"expired at 20\S+, and it is 20\S+ by this device's clock")


@pytest.mark.parametrize(
    "keys", [keyconfig.encode_list([challenge.KEY.config]), b"", b"\0\4\1\xff\xff\0"]
)
def test_no_prompt_is_sealed_to_the_public_key_or_to_none(case, keys):
    case.restate(keys=keys)
    case.fails("key")


def test_the_statement_is_hashed_as_it_travelled(case):
    case.evidence = replace(case.evidence, statement=case.evidence.statement + b" ")
    case.fails("key")


def test_an_expired_release_is_refused(case):
    case.release(expires=case.now)
    case.fails("release", r"expired at 20\S+, and it is 20\S+ by this device's clock")


@pytest.mark.parametrize("error", [-400 * 86400, -2 * 86400, -600, 7200, 2 * 86400, 400 * 86400])
def test_a_wrong_clock_is_named_whichever_check_it_trips(case, remote, error):
    for each in (case, remote):
        each.now += error
        with pytest.raises(VerificationError, match=f"{rfc3339(each.now)} by this device's"):
            each.verify()


def test_the_right_compose_file_on_another_image_is_refused(case):
    case.release(images=(image("tdx", gpu=False),))
    case.fails("release")


def test_a_listed_machine_cannot_answer_under_another_name(case):
    case.manifest = replace(case.manifest, nodes=(*case.manifest.nodes, Node("node-2", "0" * 32)))
    case.fails("node", name="node-2")


@pytest.mark.parametrize("models", [("stand-in", "unlisted"), ()])
def test_a_node_must_serve_listed_models_only(case, models):
    case.restate(models=models)
    case.fails("model")


def test_a_node_is_used_only_for_the_models_of_its_roster_entry(case):
    (node,), (model,) = case.manifest.nodes, case.manifest.releases[0].models
    case.release(models=(model, replace(model, name="other")))
    case.restate(models=("stand-in", "other"))
    assert list(case.verify().models) == ["stand-in", "other"]
    case.manifest = replace(case.manifest, nodes=(replace(node, models=("other", "third")),))
    assert list(case.verify().models) == ["other"]
    case.restate(models=("stand-in",))
    case.fails("model", "no model that the roster lists")


def test_a_missing_gpu_is_refused(case):
    case.evidence = replace(case.evidence, gpu=None)
    case.fails("gpu", "vouches for none")


def test_gpu_evidence_that_the_gateway_did_not_vouch_for_is_refused(case):
    case.restate(boot_quote=digest(b"another"))
    case.fails("gpu", "vouches for none")


@pytest.mark.parametrize(
    ("vm", "same_nonce", "match"),
    [
        ({"chip": "other"}, True, "another machine"),
        ({"compose": b"other"}, True, "another machine"),
        ({"debug": True}, True, "Debug"),
        ({}, False, "nonce"),
    ],
)
def test_the_gpu_must_be_bound_to_this_very_machine(case, vm, same_nonce, match):
    gpu = case.evidence.gpu
    data = tdx.parse(gpu.boot_quote.raw).report_data if same_nonce else os.urandom(64)
    boot = case.quote(data, **vm)
    case.evidence = replace(case.evidence, gpu=replace(gpu, boot_quote=boot))
    case.restate(boot_quote=digest(boot.raw))
    case.fails("gpu", match)


def test_a_twin_on_the_same_sev_snp_chip_cannot_lend_its_gpu():
    with Sandbox(platform="snp") as sandbox:
        case = Case(sandbox)
    case.verify()
    case.restate()  # The fresh quote is now of a second VM, with the same chip and software.
    case.fails("gpu", "another machine")


def test_a_machine_without_a_gpu_cannot_borrow_one_that_signs_zeros(case):
    boot = case.quote(bytes(64))
    verdict = case.factory.nras(case.factory.gpu_document(bytes(32)), case.now)
    token = nvidia.token_from(verdict, case.factory.jwks(case.now))
    case.evidence = replace(case.evidence, gpu=GpuEvidence(boot, token))
    case.restate(boot_quote=digest(boot.raw))
    case.fails("gpu", "binds no GPU")


def test_a_remote_backend_is_reported_with_its_limits(remote):
    remote.verify()
    assert "dates from its boot" in remote.passed["backend"]
    assert "name only" in remote.passed["model"]


def test_a_remote_backend_needs_the_evidence_that_the_gateway_vouched_for(remote):
    genuine = remote.evidence
    remote.evidence = replace(genuine, backends={})
    remote.fails("backend")
    remote.evidence = genuine
    remote.restate(backends={"stand-in": digest(b"another quote")})
    remote.fails("backend")


def test_a_remote_backend_must_be_on_the_roster_for_this_node(remote):
    (node,) = remote.manifest.nodes
    assert node.backends
    other = Node("node-2", "0" * 32, backends=node.backends)
    remote.manifest = replace(remote.manifest, nodes=(replace(node, backends=()), other))
    remote.fails("backend", "does not list the machine behind stand-in")


def test_secretvm_is_refused_until_the_app_trusts_its_operator(case):
    assert [each.party for each in case.verify().trusted] == ["publisher", "operator"]
    case.distrust("operator")
    case.fails("release", r"\.env file.*read prompts.*trust_operator=True", trust=["publisher"])
    assert ".env" in case.verify(trust=["operator"]).trusted[-1].could


@pytest.fixture
def sound_platform(monkeypatch):
    monkeypatch.setitem(KINDS, "secretvm", KINDS["secretvm"]._replace(operator_could=None))


@pytest.mark.usefixtures("sound_platform")
def test_a_platform_that_closes_its_gaps_needs_no_trust_but_a_remote_backend_does(case, remote):
    case.distrust("operator")
    assert "operator" not in [each.party for each in case.verify().trusted]
    remote.distrust("operator")
    remote.fails("backend", "sizes and times.*trust_operator")
    assert "sizes and times" in remote.verify(trust=["operator"]).trusted[-1].could


@pytest.mark.usefixtures("sound_platform")
@pytest.mark.parametrize("status", get_args(TdxStatus)[1:])
def test_so_does_a_policy_that_admits_outdated_firmware(case, status):
    case.distrust("operator")
    case.service = replace(case.service, hardware=Policy(("UpToDate", status)))
    case.fails("hardware", "up to date.*trust_operator")
    assert "up to date" in case.verify(trust=["operator"]).trusted[0].could


def test_a_remote_backend_needs_its_gpu_token(remote):
    stapled = replace(remote.evidence.backends["stand-in"], token=None)
    remote.evidence = replace(remote.evidence, backends={"stand-in": stapled})
    remote.fails("gpu")


def test_verification_lasts_until_the_first_thing_expires(case):
    case.restate(expires=case.now + 10**6)
    assert case.verify().expires <= case.now + 3600
    case.restate(expires=case.now + 60)
    assert case.verify().expires == case.now + 60
    case.release(expires=case.now + 30)
    assert case.verify().expires == case.now + 30
    case.service = replace(case.service, log=replace(case.service.log, max_age=600))
    case.release(expires=case.now + 10**6)
    case.restate(expires=case.now + 10**6)
    assert case.verify().expires <= case.now + 601


def test_damaged_evidence_fails_a_check_or_changes_nothing_that_matters(case):
    data, generator = zlib.decompress(parcel.pack(case.evidence)), random.Random(1)
    genuine = case.verify()
    for _ in range(150):
        damaged = bytearray(data)
        damaged[generator.randrange(len(data))] = generator.choice(b'"{}\\\xff0Aa')
        try:
            node = case.verify(zlib.compress(damaged, 0))
        except (FormatError, VerificationError):
            continue
        assert node.holds_keys_of(genuine)
        assert (node.hardware_id, node.release) == (genuine.hardware_id, genuine.release)
