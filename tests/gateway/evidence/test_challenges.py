import asyncio
import os
import threading

import pytest

from support.service import Standard
from underseal_core import bhttp
from underseal_core.attestation import tdx
from underseal_core.errors import NetworkError, Refusal
from underseal_core.ohttp import media
from underseal_core.protocol import challenge, parcel
from underseal_core.protocol.constants import GATEWAY_PATH
from underseal_core.tlog import merkle
from underseal_gateway.evidence import challenges
from underseal_net.process import lifetime
from underseal_net.upstream.pool import Pool
from underseal_sandbox.hardware import Vm


async def test_a_thousand_challenges_to_slow_hardware_take_two_quotes_at_most(shared, monkeypatch):
    quoted, quote = [], Vm.quote
    arrived, all_in, enqueue = [], threading.Event(), challenges.Challenges.answer

    def counted(batches, nonce):
        arrived.append(nonce)
        if len(arrived) == len(nonces):
            all_in.set()
        return enqueue(batches, nonce)

    def slow(vm, report_data):
        quoted.append(report_data)
        all_in.wait(60)
        return quote(vm, report_data)

    lifetime.raise_file_limit()
    pool = Pool(shared.plan.url("node-1"), connect_time=60)
    nonces = [os.urandom(32) for _ in range(1000)]
    requests = [challenge.seal(nonce, 1 << 22) for nonce in nonces]
    connected, together = [], asyncio.Event()

    async def body(sealed):  # All are connected before any is sent.
        connected.append(sealed)
        if len(connected) == len(requests):
            together.set()
        await together.wait()
        yield sealed

    async def ask(sealed):
        fields = [("content-type", media.REQUEST)]
        answer = await pool.request("POST", GATEWAY_PATH, fields, body(sealed), length=len(sealed))
        return await answer.read_all(1 << 22)

    monkeypatch.setattr(Vm, "quote", slow)
    monkeypatch.setattr(challenges.Challenges, "answer", counted)
    monkeypatch.setattr("underseal_gateway.evidence.quoter.QUOTE_TIMEOUT", 90)
    answers = await asyncio.gather(*(ask(sealed) for sealed, _ in requests))
    pool.close()
    assert len(quoted) <= 2
    for nonce, (_, opener), answer in zip(nonces, requests, answers, strict=True):
        content = bhttp.ResponseDecoder().feed(opener.feed(answer) + opener.finish())
        evidence = parcel.unpack(content, {})[0]
        proof, leaf = evidence.nonce, merkle.leaf_hash(nonce)
        root = merkle.root_from_inclusion(leaf, proof.index, proof.size, proof.path)
        assert root == tdx.parse(evidence.quote.raw).report_data[32:]


def test_a_nonce_never_stands_in_report_data_as_it_is(shared):
    nonce = os.urandom(32)
    assert nonce not in Standard(shared).evidence(nonce).quote.raw


async def test_waiting_is_bounded_and_neither_a_failure_nor_a_hang_up_stops_the_next(monkeypatch):
    monkeypatch.setattr(challenges, "MAX_WAITING", 3)
    failures = [NetworkError("no quote")]

    async def attest(root):
        if failures:
            raise failures.pop()
        return lambda proof: proof

    batches = challenges.Challenges(attest)
    waiting = [asyncio.create_task(batches.answer(bytes(32))) for _ in range(3)]
    await asyncio.sleep(0)
    with pytest.raises(Refusal, match="too many"):
        await batches.answer(bytes(32))
    waiting.pop().cancel()
    worker = asyncio.create_task(batches.maintain())
    for task in waiting:
        with pytest.raises(Refusal, match="cannot get a quote"):
            await task
    assert (await batches.answer(bytes(32))).size == 1
    worker.cancel()
