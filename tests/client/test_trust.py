"""Whom an app must trust, through each way in, against a service that is judged as a real one."""

import json
import subprocess
import sys

import pytest
from msgspec.structs import replace

import underseal
from support.data import data_bytes
from support.service import CHAT, chat
from underseal_core.protocol.service import LogTrust
from underseal_core.tlog import note
from underseal_core.tlog.keys import KeyType, Signer, parse_witness_key
from underseal_core.verify import witnesses
from underseal_publisher.log import service_file

FLAGS = {"operator": "release", "publisher": "log"}


def strict(sandbox, tmp_path, *parties, **log):
    service = sandbox.publisher.service()
    service = replace(
        service,
        simulated=replace(service.simulated, untrusted=parties),
        log=replace(service.log, **log),
    )
    path = tmp_path / "strict.toml"
    path.write_bytes(service_file.render(service))
    return path


def vkeys(sandbox):
    policy = witnesses.policy_of(sandbox.publisher.service().log)
    return [party.key.vkey for party in policy.witnesses.values()]


def parties(service, **options):
    with underseal.Client(service, **options) as client:
        return [reliance.party for reliance in client.verify().trusted]


@pytest.mark.parametrize(("party", "check"), FLAGS.items())
def test_no_prompt_leaves_until_the_app_trusts_the_party(shared, tmp_path, party, check):
    service, (other,) = strict(shared, tmp_path, party), FLAGS.keys() - {party}
    seen = len(shared.parties["model"].received)
    with (
        underseal.Client(service, allow_simulated=True, **{f"trust_{other}": True}) as client,
        pytest.raises(underseal.VerificationError, match=f"could.*trust_{party}=True") as caught,
    ):
        client.post(CHAT, json=chat())
    assert caught.value.check == check
    assert len(shared.parties["model"].received) == seen
    with underseal.openai_client(service, **{f"trust_{party}": True}) as ai:
        assert ai.chat.completions.create(**chat()).choices


def test_a_report_names_each_trusted_party_once(shared):
    assert parties(shared.service) == ["publisher", "operator"]


def test_every_quorum_needs_a_witness_that_the_app_knows(shared, tmp_path):
    """Two of three must cosign. That the file calls none its own counts for nothing."""
    service, keys = strict(shared, tmp_path, "publisher", own_witnesses=()), vkeys(shared)
    for named in ([], keys[:1]):
        with pytest.raises(underseal.VerificationError, match="no witness that this app knows"):
            parties(service, witnesses=named)
    # With the third, each of these two could cosign a history that the other never sees.
    with pytest.raises(underseal.VerificationError, match="two quorums"):
        parties(service, witnesses=keys[:2])
    assert parties(service, witnesses=keys) == ["operator"]


@pytest.mark.parametrize(
    ("groups", "sound"),
    [
        ("group q any a b", False),
        ("group q 2 a b own", False),
        ("group g any a b\ngroup q all g own", False),
        ("group q 2 a b c", True),
        ("group q 3 a b c own", True),
        ("group g any b own\ngroup q all g a", True),
    ],
)
def test_any_two_quorums_must_share_an_independent_witness(groups, sound):
    log = Signer.generate("example.org/log", KeyType.ED25519).verifier.vkey
    own = Signer.generate("example.org/own", KeyType.ED25519_COSIGNATURE).verifier.vkey
    keys = zip(("a", "b", "c", "own"), (*witnesses.PUBLIC, own), strict=True)
    lines = [f"log {log}", *(f"witness {name} {key}" for name, key in keys), groups, "quorum q"]
    assert (witnesses.publisher_could(LogTrust("\n".join(lines))) is None) == sound


def test_a_revocation_may_take_a_day_at_most(shared, tmp_path):
    keys = vkeys(shared)
    day = strict(shared, tmp_path, "publisher", max_age=86400)
    assert parties(day, witnesses=keys) == ["operator"]
    with pytest.raises(underseal.VerificationError, match=r"over a day.*trust_publisher"):
        parties(strict(shared, tmp_path, "publisher", max_age=86401), witnesses=keys)


def test_a_public_witness_counts_by_its_key_and_not_by_its_name():
    log = Signer.generate("example.org/log", KeyType.ED25519).verifier.vkey
    impostor = Signer.generate("witness.glasklar.is", KeyType.ED25519_COSIGNATURE).verifier.vkey

    def could(vkey):
        return witnesses.publisher_could(LogTrust(f"log {log}\nwitness w {vkey}\nquorum w\n"))

    assert [could(vkey) for vkey in witnesses.PUBLIC] == [None] * 3
    assert could(impostor)


def test_the_public_witnesses_cosigned_a_real_checkpoint():
    signed = note.parse(data_bytes("tlog/notes/seasalp.checkpoint"))
    assert all(parse_witness_key(vkey).verify(signed) for vkey in witnesses.PUBLIC)


@pytest.mark.parametrize(
    "options",
    [{"trust_operator": "false"}, {"trust_publisher": 1}, {"witnesses": "a"}, {"witnesses": ["a"]}],
)
def test_trust_is_never_granted_by_accident(shared, options):
    with pytest.raises(underseal.ConfigError, match=next(iter(options))):
        underseal.Client(shared.service, **options)


def test_the_flags(shared, tmp_path):
    service = strict(shared, tmp_path, *FLAGS)

    def run(*words):
        command = [sys.executable, "-m", "underseal", *words, "--service", service]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    refused = run("chat", "--trust-publisher", "hello")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "--trust-operator" in refused.stderr
    named = [f"--witness={vkey}" for vkey in vkeys(shared)]
    report = json.loads(run("verify", "--json", "--trust-operator", *named).stdout)
    assert report["ok"]
    assert [each["party"] for each in report["trusted"]] == ["operator"]
    assert (
        "The publisher is trusted" in run("verify", "--trust-operator", "--trust-publisher").stdout
    )
