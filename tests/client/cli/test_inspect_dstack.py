import codecs
import json
from hashlib import sha384

import pytest
from msgspec.structs import replace

from client.cli.test_inspect import run as run
from support.dstack_answer import dstack_answer
from support.evidence import NOW, factory, real
from underseal._cli.inspect import reading, saved
from underseal._cli.inspect.expected import Expected
from underseal_core.workload.dstack.events import Event
from underseal_sandbox.hardware.dstack import boot_events

INTEL = "tdx/collateral_90c06f_2026-06-29.json"
KMS, GPU = "dstack/getquote_kms.json", "dstack/getquote_gpu.json"
APP = b'{\n  "name": "app"\n}\n'
NONE = Event("key-provider", b'{"name":"none","id":""}')


def edited(name, edit):
    answer = json.loads(real(name))
    log = json.loads(answer["event_log"])
    edit(log)
    return json.dumps(answer | {"event_log": json.dumps(log)}).encode()


def entry(log, name):
    return next(each for each in log if each["event"] == name)


@pytest.mark.parametrize(
    ("name", "provider", "compose"), [(KMS, "kms", "86b0e55f"), (GPU, "local-sgx", "3763bc34")]
)
def test_a_real_answer_verifies_and_keeps_its_disk(run, name, provider, compose):
    result = run(name, INTEL)
    assert result.exit_code == 0
    assert [check for check, ok in result.marks.items() if ok] == ["hardware", "event-log"]
    claims = result.json["claims"]
    assert claims["compose_sha256"].startswith(compose)
    assert claims["disk"].startswith("can cross a boot")
    assert f'"{provider}"' in claims["disk"]
    assert claims["boot"].startswith("not one that a release allows: its disk key outlives")
    assert "can cross a boot" in run(name, INTEL, more=()).stdout


def test_without_collateral_nothing_is_verified(run):
    result = run(KMS)
    assert (result.exit_code, set(result.marks.values())) == (2, {None})
    assert "FMSPC 90c06f" in result.stderr


@pytest.mark.parametrize("name", [KMS, GPU])
@pytest.mark.parametrize("register", range(4))
@pytest.mark.parametrize("change", ["drop", "repeat", "swap", "alter"])
def test_a_tampered_log_fails_and_names_the_register(run, name, register, change):
    def edit(log):
        first, second = [n for n, each in enumerate(log) if each["imr"] == register][:2]
        if change == "drop":
            del log[first]
        elif change == "repeat":
            log.append(log[first])
        elif change == "swap":
            log[first], log[second] = log[second], log[first]
        else:  # In RTMR3 the digest stays, and must not be believed.
            log[first]["event_payload" if register == 3 else "digest"] = sha384().hexdigest()

    result = run(edited(name, edit), INTEL)
    assert (result.exit_code, result.marks["event-log"]) == (1, False)
    assert result.json["checks"][1]["detail"].endswith(f"the quote's RTMR{register}")
    assert "disk" not in result.json["claims"]


def test_a_log_cannot_hide_an_event_in_its_name(run):
    def edit(log):
        provider = entry(log, "key-provider")
        start, rest = bytes.fromhex(provider["event_payload"]).split(b":", 1)
        provider |= {"event": f"key-provider:{start.decode()}", "event_payload": rest.hex()}

    assert run(edited(KMS, edit), INTEL).json == run(KMS, INTEL).json


@pytest.mark.parametrize(
    "save",
    [
        lambda answer: codecs.BOM_UTF8 + json.dumps(answer).encode(),
        lambda answer: json.dumps(answer, indent=2).replace("\n", "\r\n").encode(),
        lambda answer: json.dumps(answer | {"quote": "0x" + answer["quote"].upper()}).encode(),
        lambda answer: json.dumps(answer | {"event_log": json.loads(answer["event_log"])}).encode(),
    ],
)
def test_an_answer_as_people_save_it(run, save):
    assert run(save(json.loads(real(KMS))), INTEL).json == run(KMS, INTEL).json


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ({"event_log": None}, {}, "dstack's answer is malformed"),
        ({"event_log": "[{"}, {}, "event log is malformed"),
        ({"event_log": '[{"imr": 4}]'}, {}, "other than RTMR0 to RTMR3"),
        ({"event_log": '[{"imr": 0, "digest": "x"}]'}, {}, "event log is malformed"),
        ({"event_log": '[{"imr": 3, "event_payload": "x"}]'}, {}, "event log is malformed"),
        ({"quote": 5}, {}, "its quote is not text"),
        ({"quote": "abc"}, {}, "odd number"),
        ({"quote": ""}, {}, "TDX quote is malformed"),
        ({}, {"registry": "secretvm/registry_tdx.csv"}, "only for a SecretVM"),
    ],
)
def test_an_unreadable_answer(run, change, options, words):
    result = run(json.dumps(json.loads(real(KMS)) | change).encode(), INTEL, **options)
    assert result.exit_code == 2
    assert words in result.json["error"]


def test_a_real_answer_with_another_file(run):
    result = run(KMS, INTEL, compose=APP)
    assert (result.exit_code, result.marks["workload"]) == (1, False)


@pytest.fixture
def simulated(tmp_path):
    def inspect(events, compose=None):
        answer, collateral = tmp_path / "answer", tmp_path / "collateral"
        answer.write_bytes(dstack_answer(events))
        collateral.write_text(json.dumps(factory().intel.collateral(NOW)))
        inputs = reading.load(answer, [collateral])
        return saved.verify(inputs, Expected(compose), NOW, factory().roots)

    return inspect


@pytest.mark.parametrize("gpu", [False, True])
def test_the_boot_of_a_release(simulated, gpu):
    found = simulated(boot_events(APP, gpu=gpu), APP)
    assert found.exit_status == 0
    assert [check.name for check in found.checks if check.ok][1:] == ["event-log", "workload"]
    assert found.claims["disk"].startswith("cannot cross a boot")
    assert found.claims["boot"] == "one that a release allows"


@pytest.mark.parametrize(
    ("compose", "hint"),
    [
        (codecs.BOM_UTF8 + APP, "without its byte order mark"),
        (APP.replace(b"\n", b"\r\n"), "with LF line endings"),
        (APP.rstrip(), "with one final newline"),
        (b"{}", "the whole app-compose.json"),
    ],
)
def test_a_file_that_was_not_measured(simulated, compose, hint):
    found = simulated(boot_events(APP, gpu=False), compose)
    assert found.exit_status == 1
    assert hint in found.checks[2].detail


def test_a_containers_events_say_nothing_of_the_boot(simulated):
    booted = boot_events(b"other", gpu=False, kept_disk=True)
    found = simulated([*booted, *boot_events(APP, gpu=False)], APP)
    assert found.exit_status == 1
    assert found.claims["disk"].startswith("can cross")
    silent = [event for event in booted if event.name != NONE.name]
    assert "names no key provider" in simulated([*silent, NONE]).claims["disk"]


def test_a_new_key_protects_only_an_encrypted_disk(simulated):
    booted = boot_events(APP, gpu=False)
    booted[-2] = replace(booted[-2], payload=b"0")
    claims = simulated(booted).claims
    assert claims["disk"].startswith("may cross")
    assert "storage-encrypted has another value" in claims["boot"]
