"""A dishonest service in each of the sandbox's ways."""

import pytest

import underseal
from support.service import CHAT, chat, meddling, prompts
from underseal_core.errors import ConfigError
from underseal_sandbox import Sandbox
from underseal_sandbox.plan import Fault

FAILS = {
    "forged-quote": "hardware",
    "debug-enabled": "hardware",
    "outdated-tcb": "hardware",
    "replayed-evidence": "freshness",
    "swapped-key": "key",
    "unpublished-release": "release",
    "revoked-release": "release",
    "foreign-node": "node",
    "swapped-backend": "backend",
    "unwitnessed-log": "log",
    "stale-checkpoint": "log",
    "bad-gpu": "gpu",
    "publisher-quorum": "log",
    "unmeasured-boot": "release",
    "borrowed-gpu": "gpu",
    "foreign-backend": "backend",
}
OTHERS = ("consistency", "model")
# The rest do not depend on the platform.
ON_SNP = (
    "forged-quote",
    "debug-enabled",
    "outdated-tcb",
    "unpublished-release",
    "foreign-node",
    "borrowed-gpu",
)
ON_DSTACK = [fault for fault, check in FAILS.items() if check != "backend"]
PLATFORMS = {"tdx": {}, "snp": {"platform": "snp"}, "dstack": {"workload": "dstack"}}


@pytest.mark.parametrize(
    ("platform", "fault"),
    [
        *(("tdx", f.value) for f in Fault if f != Fault.TWIN_NODE),
        *(("snp", f) for f in ON_SNP),
        *(("dstack", f) for f in ON_DSTACK),
    ],
)
def test_the_client_names_the_check_and_nothing_sealed_with_the_prompt_leaves(platform, fault):
    with (
        Sandbox(fault=fault, **PLATFORMS[platform]) as sandbox,
        meddling(sandbox) as relay,
        underseal.Client(relay.service) as client,
    ):
        for attempt in (lambda: client.post(CHAT, json=chat()), client.verify):
            with pytest.raises(underseal.VerificationError) as caught:
                attempt()
            assert caught.value.check == FAILS[fault]
        report = client.report()
        assert not report.ok
        assert [check.name for check in report.nodes[0].checks if not check.ok] == [FAILS[fault]]
        assert relay.challenges
        assert all(post.is_challenge and len(post.body) < 150 for post in relay.posts)
        assert not prompts(sandbox)


@pytest.mark.parametrize(
    ("platform", "remote_backend"),
    [("tdx", False), ("tdx", True), ("snp", False), ("snp", True), ("dstack", False)],
)
def test_an_honest_service_passes_every_check(platform, remote_backend):
    with (
        Sandbox(remote_backend=remote_backend, **PLATFORMS[platform]) as sandbox,
        underseal.Client(sandbox.service) as client,
    ):
        report = client.verify()
        assert report.ok
        assert report.simulated
        assert {check.name for check in report.nodes[0].checks} == {*FAILS.values(), *OTHERS}
        assert "no hardware protection" in report.nodes[0].checks[0].detail
        assert "marmalade" in client.post(CHAT, json=chat("marmalade")).text


def test_trust_in_the_operator_accepts_secretvms_unmeasured_boot():
    with (
        Sandbox(fault="unmeasured-boot") as sandbox,
        underseal.Client(sandbox.service, trust_operator=True) as client,
    ):
        assert "operator" in {reliance.party for reliance in client.verify().trusted}
        assert client.post(CHAT, json=chat()).status_code == 200


def test_nothing_accepts_a_kept_disk_on_dstack():
    with (
        Sandbox(fault="unmeasured-boot", workload="dstack") as sandbox,
        underseal.Client(sandbox.service, trust_operator=True, trust_publisher=True) as client,
        pytest.raises(underseal.VerificationError, match="disk key outlives a boot"),
    ):
        client.verify()


@pytest.mark.parametrize("workload", ["secretvm", "dstack"])
def test_with_the_operator_untrusted_only_dstack_needs_no_flag(tmp_path, workload):
    with Sandbox(workload=workload, tokens=True) as sandbox:
        text = sandbox.service.read_text()
        service = tmp_path / "service.toml"
        service.write_text(text.replace("[simulated]", '[simulated]\nuntrusted = ["operator"]'))
        with underseal.Client(service, api_key=sandbox.api_key) as client:
            if workload == "secretvm":
                with pytest.raises(underseal.VerificationError, match="trust_operator"):
                    client.verify()
            else:
                assert "operator" not in {reliance.party for reliance in client.verify().trusted}
                assert "marmalade" in client.post(CHAT, json=chat("marmalade")).text


@pytest.mark.parametrize("fault", sorted(FAILS.keys() - ON_DSTACK))
def test_a_fault_that_dstack_cannot_have_is_refused(fault):
    with pytest.raises(ConfigError, match="need the workload secretvm"):
        Sandbox(fault=fault, workload="dstack")


def test_verify_challenges_often_enough_to_see_twins():
    with Sandbox(fault="twin-node") as sandbox, underseal.Client(sandbox.service) as client:
        with pytest.raises(underseal.VerificationError, match="gateways at once") as caught:
            client.verify()
        assert caught.value.check == "key"
