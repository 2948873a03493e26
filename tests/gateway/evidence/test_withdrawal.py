"""A gateway serves only while the newest manifest lists it."""

import pytest
from msgspec.structs import replace

import underseal
from support.service import CHAT, Standard, chat, message, prompts, refresh_logs, wait_until
from underseal_sandbox import Sandbox

PROMPT = message(chat(), fields=[("content-type", "application/json")])


def without_backends(manifest):
    return replace(manifest, nodes=(replace(manifest.nodes[0], backends=()),))


def no_nodes(manifest):
    return replace(manifest, nodes=())


def no_releases(manifest):
    return replace(manifest, releases=())


def health(standard, sandbox):
    response = standard.http.get(sandbox.plan.url("node-1") + "/healthz")
    return response.status_code, response.text


@pytest.mark.parametrize(
    ("options", "change", "check"),
    [
        ({}, no_releases, "release"),
        ({"workload": "dstack"}, no_releases, "release"),
        ({"platform": "snp"}, no_nodes, "node"),
        ({"remote_backend": True}, without_backends, "backend"),
    ],
)
def test_it_drops_its_keys_and_a_running_app_learns_which_check_fails(options, change, check):
    with Sandbox(relay_rate=0, **options) as sandbox, underseal.Client(sandbox.service) as client:
        standard = Standard(sandbox)
        key = standard.key()
        client.post(CHAT, json=chat()).raise_for_status()
        sandbox.publisher.update(change)
        refresh_logs(sandbox)

        assert health(standard, sandbox) == (503, "withdrawn\n")
        assert standard.post(standard.seal(PROMPT, key)[0]).status_code == 400
        refused = standard.ask(PROMPT)
        assert (refused.status, refused.code) == (503, "withdrawn")
        with pytest.raises(underseal.VerificationError) as caught:
            client.post(CHAT, json=chat())
        assert (caught.value.check, len(prompts(sandbox))) == (check, 1)


def test_it_serves_again_once_it_is_listed_again(sandbox):
    standard, listed = Standard(sandbox), sandbox.publisher.manifest()
    sandbox.publisher.update(no_nodes)
    sandbox.stop("node-1")
    sandbox.start("node-1")
    assert standard.ask(PROMPT).code == "withdrawn"
    sandbox.publisher.update(lambda _: replace(listed, nodes=(replace(listed.nodes[0], name="x"),)))
    refresh_logs(sandbox)
    assert (standard.ask(PROMPT).status, health(standard, sandbox)) == (200, (200, "ok\n"))


def test_the_keys_go_though_nobody_calls(sandbox):
    keys = sandbox.parties["node-1"].keys
    (before,) = keys.live
    sandbox.publisher.update(no_releases)
    refresh_logs(sandbox)
    wait_until(lambda: before not in keys.live)
