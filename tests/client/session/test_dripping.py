"""A host that sends a byte now and then is never silent, and must not hold a client for that."""

import asyncio

import pytest
from aiohttp import web

import underseal
from support.service import CHAT, chat, meddling
from underseal._session import survey
from underseal._session.relay import HUNG
from underseal_core.ohttp import media
from underseal_sandbox import Sandbox


@pytest.fixture(scope="module")
def three():
    with Sandbox(nodes=3, relay_rate=0, delay=0.1) as sandbox:
        yield sandbox


async def drip(request):
    response = web.StreamResponse(headers={"content-type": media.CHUNKED_RESPONSE})
    await response.prepare(request)
    while True:
        await response.write(b"\0")  # Zeros make a nonce, and then begin a final chunk.
        await asyncio.sleep(0.2)


def test_a_prompt_goes_to_another_node(three):
    async def first_drips(post, request):
        if not post.is_challenge and post.node == relay.sealed[0].node:
            return await drip(request)
        return None

    with (
        meddling(three, first_drips, min_nodes=1) as relay,
        underseal.Client(relay.service, timeout=30) as client,
    ):
        assert client.post(CHAT, json=chat()).headers["underseal-node"] != relay.sealed[0].node


def test_a_held_answer_has_time_to_cross_a_slow_link(three):
    async def slow(post, request):
        if post.is_challenge:
            return None
        body = await relay.fetch(post)
        response = web.StreamResponse(headers={"content-type": media.CHUNKED_RESPONSE})
        await response.prepare(request)
        await response.write(body[:200])  # The first frame.
        await asyncio.sleep(HUNG + 1)  # TLS gives no byte of a record before its last.
        await response.write(body[200:])
        return response

    with meddling(three, slow, min_nodes=1) as relay, underseal.Client(relay.service) as client:
        assert client.post(CHAT, json=chat()).status_code == 200
    assert len(relay.sealed) == 1


def test_a_report_waits_no_longer_than_for_a_challenge(three, monkeypatch):
    async def chunked_drips(post, request):
        return await drip(request) if "incremental" in post.headers else None

    monkeypatch.setattr(survey, "CHALLENGE_TIMEOUT", 1)
    with (
        meddling(three, chunked_drips, min_nodes=1) as relay,
        underseal.Client(relay.service, timeout=None) as client,
    ):
        assert sum(node.ok for node in client.verify().nodes) == 2
