"""npm's ohttp-ts as a standard client of our relay and gateway."""

import json

import httpx
import pytest

from support import ohttp_ts
from underseal_core.ohttp import hpke, keyconfig, media
from underseal_core.ohttp.keyconfig import GatewayKey
from underseal_sandbox.parties.model import GREETING

CHAT = "https://underseal.invalid/v1/chat/completions"

both_forms = pytest.mark.parametrize("chunked", [False, True], ids=["whole", "chunked"])


@pytest.fixture(scope="module")
def url(shared):
    return f"{shared.plan.url('relay')}/{shared.plan.nodes[0]}"


@pytest.fixture(scope="module")
def keys(url):
    answer = httpx.get(url, trust_env=False).raise_for_status()
    assert answer.headers["content-type"] == media.KEYS
    return answer.content


@pytest.fixture
def chat(shared, keys, url):
    with ohttp_ts.client() as client:

        def chat(prompt, *, stream=False, model=shared.model, keys=keys, **options):
            body = {"model": model, "messages": [{"role": "user", "content": prompt}]}
            content = json.dumps(body | {"stream": stream}).encode()
            headers = {"content-type": "application/json"}
            return client.call(keys, url, CHAT, content, headers=headers, **options)

        yield chat


def streamed_text(body):
    *events, last = [event.removeprefix(b"data: ") for event in body.strip().split(b"\n\n")]
    assert last == b"[DONE]"
    return "".join(json.loads(e)["choices"][0]["delta"].get("content", "") for e in events)


def test_the_first_key_is_the_one_that_every_client_knows(keys):
    first = keyconfig.decode_list(keys)[0]
    assert (first.kem_id, *first.suites[0]) == (hpke.X25519, hpke.HKDF_SHA256, hpke.AES_128_GCM)


@both_forms
def test_every_suite(chat, chunked):
    for kem in hpke.KEMS:
        for aead in hpke.AEADS:
            answer = chat("hello", chunked=chunked, kem=kem, aead=aead)
            assert (answer.status, answer.headers["content-type"]) == (200, "application/json")
            message = json.loads(answer.read())["choices"][0]["message"]
            assert message["content"] == GREETING + "hello"


@both_forms
def test_a_streamed_call(chat, chunked):
    prompt = "long " * 20_000
    answer = chat(prompt, stream=True, chunked=chunked)
    assert answer.headers["content-type"].startswith("text/event-stream")
    assert streamed_text(answer.read()) == GREETING + prompt


def test_a_stream_arrives_while_the_model_writes(chat, shared, monkeypatch):
    model, prompt = shared.parties["model"], "word " * 200
    monkeypatch.setattr(model, "delay", 0.2)
    answer = chat(prompt, stream=True, chunked=True)
    first = next(answer.pieces)
    assert model.active == 1
    model.delay = 0
    assert streamed_text(first + answer.read()) == GREETING + prompt


@both_forms
def test_a_refusal_is_sealed(chat, chunked):
    answer = chat("hello", model="other", chunked=chunked)
    assert answer.status == 404
    assert json.loads(answer.read())["error"]["code"] == "model_not_found"


@both_forms
def test_a_stale_key_gets_the_standard_problem(chat, keys, chunked):
    stale = GatewayKey.generate(keyconfig.decode_list(keys)[0].key_id, hpke.X25519)
    with pytest.raises(ohttp_ts.PeerError, match=f"400 in the clear.*{media.KEY_PROBLEM}"):
        chat("hello", keys=keyconfig.encode_list([stale.config]), chunked=chunked)
