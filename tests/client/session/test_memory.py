"""The client stands in for a server's stored answers, and answers listings itself."""

import json

import openai
import pytest

import underseal
from underseal._session import memory
from underseal_core import minimal
from underseal_core.errors import Refusal

SAID = {"type": "message", "id": "msg", "role": "assistant", "content": 'see "id":"msg"'}


def ask(kept, **body):
    body = json.dumps({"model": "m", **body}).encode()
    return kept.recall(minimal.parse("POST", "/v1/responses", [], body))


def answered(kept, **body):
    answer = json.dumps({"id": "resp", "output": [SAID], "tools": [{"id": "own"}]}).encode()
    return json.loads(ask(kept, **body)[1].feed(answer))


def contents(call):
    return [item["content"] for item in call.document["input"]]


def test_a_chain_is_written_out_in_order_without_its_instructions():
    kept = memory.Memory()
    first = answered(kept, input="a", instructions="i")
    reference = {"type": "item_reference", "id": first["output"][0]["id"]}
    second = answered(kept, input=[reference], previous_response_id=first["id"])
    call, _ = ask(kept, input="b", previous_response_id=second["id"])
    assert contents(call) == ["a", *[SAID["content"]] * 3, "b"]
    assert "instructions" not in call.document
    assert (first["output"][0]["content"], first["tools"]) == (SAID["content"], [{"id": "own"}])


def test_one_caller_cannot_name_or_replace_anothers_answer():
    kept = memory.Memory()
    alice, bob = answered(kept, input="alice"), answered(kept, input="bob")
    assert contents(ask(kept, previous_response_id=alice["id"])[0])[0] == "alice"
    assert contents(ask(kept, previous_response_id=bob["id"])[0])[0] == "bob"
    for guess in ({"previous_response_id": "resp"}, {"input": [{"id": "msg"}]}):
        with pytest.raises(Refusal, match="does not remember"):
            ask(kept, **guess)


def test_nothing_is_kept_when_the_app_says_so():
    assert ask(memory.Memory(), input="a", store=False)[1] is None


def test_what_was_used_longest_ago_is_forgotten(monkeypatch):
    monkeypatch.setattr(memory, "MAX_BYTES", 25_000)
    kept = memory.Memory()
    used, unused = (answered(kept, input="x" * 10_000)["id"] for _ in range(2))
    ask(kept, previous_response_id=used)
    answered(kept, input="x" * 10_000)
    assert ask(kept, previous_response_id=used)
    with pytest.raises(Refusal, match="send the whole conversation") as caught:
        ask(kept, previous_response_id=unused)
    assert caught.value.code == "previous_response_not_found"


def test_references_cannot_swell_a_request_past_its_limit(monkeypatch):
    kept = memory.Memory()
    reference = {"id": answered(kept, input="a")["output"][0]["id"]}
    monkeypatch.setattr(minimal, "MAX_REQUEST_BYTES", 1000)
    with pytest.raises(Refusal, match="with its history"):
        ask(kept, input=[reference] * 20)


@pytest.mark.parametrize("answer", [b"[", b'{"id":5,"output":[1,{"id":[]}]}', b'{"output":7}'])
def test_an_odd_answer_reaches_the_app_as_it_came(answer):
    assert ask(memory.Memory(), input="a")[1].feed(answer) == answer


def test_the_sdk_continues_a_streamed_answer(shared):
    with underseal.openai_client(shared.service) as ai:
        events = list(ai.responses.create(model="stand-in", input="one", stream=True))
        first = events[-1].response
        assert {getattr(event, "item_id", None) for event in events} == {None, first.output[0].id}
        second = ai.responses.create(model="stand-in", input="two", previous_response_id=first.id)
        ai.responses.create(model="stand-in", input="three", previous_response_id=second.id)
        body = shared.parties["model"].received[-1].body
        roles = [item["role"] for item in json.loads(body)["input"]]
        assert roles == ["user", "assistant"] * 2 + ["user"]
        assert b"_stand_in" not in body  # No id links it to the earlier requests.
        with pytest.raises(openai.BadRequestError, match="does not remember"):
            ai.responses.create(model="stand-in", input="a", previous_response_id="resp_stand_in")


def test_a_first_prompt_may_spell_its_path_and_model_otherwise(shared):
    with underseal.Client(shared.service) as client:
        asked = {"model": "Stand-In:latest", "messages": [], "user": "u", "new": 1}
        response = client.post("/chat/completions/", json=asked)
        assert (response.status_code, response.headers["underseal-dropped"]) == (200, "new, user")
        assert json.loads(shared.parties["model"].received[-1].body)["model"] == "stand-in"
        assert client.post("/api/show", json={"name": "stand-in"}).json()["model"] == "stand-in"
        assert [entry["name"] for entry in client.get("/api/ps").json()["models"]] == ["stand-in"]
