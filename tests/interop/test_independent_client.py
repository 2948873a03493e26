"""A JavaScript client that follows docs/protocol.md, on our vectors and against a sandbox."""

import json
import subprocess
import time
import tomllib
from base64 import b64decode, b64encode

import pytest
from msgspec.structs import replace

import underseal
from support import ohttp_ts
from support.evidence import patch
from support.service import CHAT, Standard, chat, meddling, prompts, refresh_logs
from support.vectors import edited, vector
from underseal_core.attestation import tdx
from underseal_core.attestation.types import TdxQuote
from underseal_core.ohttp import hpke
from underseal_core.protocol.manifest import Entry
from underseal_core.schema import from_json, to_json
from underseal_core.workload.secretvm import measure
from underseal_sandbox import Sandbox
from underseal_sandbox.hardware import Vm
from underseal_sandbox.parties.model import GREETING
from underseal_sandbox.prepare import factory_of

LEFT_OUT = {"hardware", "backend", "gpu"}  # They need the vendors' signatures.


def run(name, *arguments):
    script = ohttp_ts.SCRIPTS / "independent.mjs"
    assert script.exists(), "run `make .cache/node/installed`"
    calls = json.dumps([[name, argument] for argument in arguments]).encode()
    return json.loads(subprocess.check_output(["node", script], input=calls))


def ask(service, document):
    service = tomllib.loads(service.read_text())
    (answer,) = run(
        "chat", {"service": service, "node": "node-1", "path": CHAT, "document": document}
    )
    return answer


def text_of(answer):
    assert answer.get("status") == 200, answer
    data = bytes.fromhex(answer["data"])
    if answer["content_type"] == "application/json":
        return json.loads(data)["choices"][0]["message"]["content"]
    *events, last = [event.removeprefix(b"data: ") for event in data.strip().split(b"\n\n")]
    assert last == b"[DONE]"
    return "".join(json.loads(e)["choices"][0]["delta"].get("content", "") for e in events)


@pytest.mark.parametrize("stream", [False, True], ids=["hold", "stream"])
@pytest.mark.parametrize("prompt", ["héllo", "long " * 8000], ids=["short", "long"])
def test_a_prompt(shared, prompt, stream):
    answer = ask(shared.service, chat(prompt, stream=stream))
    assert text_of(answer) == GREETING + prompt
    assert answer["content_type"].startswith("text/event-stream") == stream


@pytest.mark.parametrize("prompt", ["hello", "long " * 8000], ids=["short", "long"])
def test_it_seals_what_looks_like_ours(shared, prompt):
    with meddling(shared) as relay, underseal.Client(relay.service) as http:
        http.post(CHAT, json=chat(prompt)).raise_for_status()
        text_of(ask(relay.service, chat(prompt)))
    seen = [(post.headers["content-type"], post.body[:7], len(post.body)) for post in relay.posts]
    assert seen[:2] == seen[2:]
    assert int.from_bytes(relay.sealed[1].body[1:3]) == hpke.XWING


def test_a_node_on_sev_snp():
    with Sandbox(platform="snp") as sandbox:
        assert text_of(ask(sandbox.service, chat())) == GREETING + "hello"


def test_a_log_of_more_than_one_tile(sandbox):
    for number in range(256):
        sandbox.publisher.append(lambda manifest, n=number: renamed(manifest, f"v{n}"))
    sandbox.publisher.cosign().require()
    refresh_logs(sandbox)
    assert len(sandbox.parties["node-1"].log.evidence.tiles) == 2
    assert text_of(ask(sandbox.service, chat())) == GREETING + "hello"


def renamed(manifest, name):
    return replace(manifest, releases=(replace(manifest.releases[0], name=name),))


def test_a_refusal(shared):
    answer = ask(shared.service, chat(temperature="warm"))
    assert (answer["status"], answer["refusal"]) == (400, "invalid_field")


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("replayed-evidence", "freshness"),
        ("swapped-key", "key"),
        ("unpublished-release", "release"),
        ("revoked-release", "release"),
        ("foreign-node", "node"),
        ("unwitnessed-log", "log"),
        ("stale-checkpoint", "log"),
    ],
)
def test_a_dishonest_service(fault, check):
    with Sandbox(fault=fault) as sandbox:
        assert ask(sandbox.service, chat())["check"] == check
        assert prompts(sandbox) == []


@pytest.mark.parametrize("name", ["evidence-tdx", "evidence-snp", "evidence-dstack"])
def test_the_evidence_vectors(name):
    given = vector(name)
    assert run("unpack", given["parcel"]) == [given["input"]["evidence"]]
    cases = [case for case in given["cases"] if case["check"] not in LEFT_OUT]
    inputs = [edited(given["input"], case["edits"]) for case in cases]
    whole, *results = run("verify", given["input"], *inputs)
    assert whole | {"expires": given["expected"]["expires"]} == given["expected"]
    for case, result in zip(cases, results, strict=True):
        expected = case["check"] or "passes"
        assert result.get("check", "passes") == expected, (case["name"], result)


def test_the_forms_of_a_quote_that_the_sandbox_does_not_use(shared):
    nonce, app_id = bytes(32), bytes(range(20))
    evidence = Standard(shared).evidence(nonce)
    factory, row = factory_of(shared.plan), shared.publisher.manifest().releases[0].images[0]
    vm = Vm(factory, "tdx", "node-1", shared.plan.published, image=row, app_id=app_id)
    report_data = tdx.parse(evidence.quote.raw).report_data
    raw = factory.intel.quote(vm.key, vm.measurements, report_data, version=5)
    dstack = {
        "service": tomllib.loads(shared.service.read_text()),
        "node": "node-1",
        "nonce": nonce.hex(),
        "now": int(time.time()),
        "seen": [],
        "evidence": json.loads(to_json(replace(evidence, quote=TdxQuote(raw, ""), boot=app_id))),
    }

    many_vcpus = vector("evidence-snp")["input"]
    manifest = from_json(b64decode(many_vcpus["evidence"]["log"]["manifest"]), Entry, "it")
    (release,) = manifest.releases
    *_, launch_digest = measure.launch_digests(release.images[0], release.compose_sha256)
    raw = patch(
        b64decode(many_vcpus["evidence"]["quote"]["raw"]), 144, bytes.fromhex(launch_digest)
    )
    edit = {"path": ["evidence", "quote", "raw"], "set": b64encode(raw).decode()}

    results = run("verify", dstack, edited(many_vcpus, [edit]))
    assert [result.get("release") for result in results] == ["sandbox", "sandbox"], results


def test_the_cover_vectors():
    results = run("uncover", *(case["response"] for case in vector("cover")))
    answers = [None if "error" in result else result for result in results]
    assert answers == [case["answer"] for case in vector("cover")]


def test_the_size_classes():
    classes = vector("size-classes")["classes"]
    assert run("sizeClass", *classes) == classes
    assert run("sizeClass", *(size + 1 for size in classes[:-1])) == classes[1:]
