"""What a gateway does with a handle, whichever client sent it."""

import json

import pytest

from support.service import CHAT, Standard, chat, message, prompts
from underseal_core.protocol import cache
from underseal_sandbox import Sandbox

HANDLE = "ab" * 32


@pytest.fixture(scope="module")
def vllm():
    with Sandbox(server="vllm", relay_rate=0) as sandbox:
        yield sandbox


def ask(sandbox, handle, document=None, path=CHAT, method="POST"):
    gateway = Standard(sandbox)
    with gateway.http:
        return gateway.ask(message(document, path, method, ((cache.FIELD, handle),)))


def salt(sandbox, handle, document, path=CHAT):
    assert ask(sandbox, handle, document, path).status == 200
    return json.loads(prompts(sandbox)[-1])["cache_salt"]


def test_the_server_gets_a_salt_that_no_caller_chose_until_the_lease_ends(vllm):
    first = salt(vllm, HANDLE, chat(cache_salt="mine"))
    assert first not in ("mine", HANDLE, salt(vllm, "cd" * 32, chat()))
    assert salt(vllm, HANDLE, chat()) == first
    known, unknown = (ask(vllm, HANDLE, None, cache.PATH, "DELETE") for _ in range(2))
    assert (known.status, known.content) == (unknown.status, unknown.content) == (200, b"")
    assert salt(vllm, HANDLE, chat()) != first


def test_a_handle_is_ignored_on_another_route(vllm):
    asked = {"model": "stand-in", "prompt": "hello"}
    assert len({salt(vllm, HANDLE, asked, "/v1/completions") for _ in range(2)}) == 2


@pytest.mark.parametrize("handle", ["ab" * 31, "ab" * 33, "AB" * 32])
def test_a_malformed_handle_is_refused(vllm, handle):
    for refusal in (ask(vllm, handle, chat()), ask(vllm, handle, None, cache.PATH, "DELETE")):
        assert (refusal.status, refusal.code) == (400, "bad_request")


def test_a_prompt_with_no_token_gets_no_lease():
    with Sandbox(tokens=True, relay_rate=0) as sandbox:
        assert ask(sandbox, HANDLE, chat()).status == 401
        assert not len(sandbox.parties["node-1"].leases)
