"""A remote backend that changes, as a client sees it through the relay and the gateway."""

import asyncio
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import underseal
from underseal_gateway.backends.remote import machine
from underseal_gateway.evidence.keys import Keys
from underseal_sandbox import Sandbox
from underseal_sandbox.hardware import Vm
from underseal_sandbox.parties.secretvm import SimulatedSecretVm


@pytest.fixture
def arrivals():
    """For each prompt that reached the VM: that boot's quote, and whether keys stood for it."""
    return []


@pytest.fixture
def sandbox(monkeypatch, arrivals):
    forward, replace = SimulatedSecretVm.forward, Keys.replace
    attested, running = set(), {}

    async def watched(vm, request):
        quote = vm.quote
        if request.method == "POST":
            while not request.content.total_bytes:
                await asyncio.sleep(0.001)
            arrivals.append((quote, quote in attested))
        return await forward(vm, request)

    def replace_keys(keys):
        replace(keys)
        if node := running.get("node-1"):
            attested.update(each.boot_quote.raw for each in node.backends.evidence().values())

    monkeypatch.setattr(Keys, "replace", replace_keys)
    monkeypatch.setattr(SimulatedSecretVm, "forward", watched)
    monkeypatch.setattr(machine, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(machine, "HEARTBEAT", 0.1)
    with Sandbox(remote_backend=True, relay_rate=0) as sandbox:
        attested.add(sandbox.parties["backend"].quote)
        running |= sandbox.parties
        yield sandbox


def answered(client, sandbox):
    body = {"model": sandbox.model, "messages": [{"role": "user", "content": "a secret"}]}
    try:
        response = client.post("/v1/chat/completions", json=body)
    except underseal.Error:
        return False
    return response.status_code == 200 and "a secret" in response.text


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_backend_restarted_under_load_gets_prompts_only_once_attested(sandbox, arrivals):
    backend, node = sandbox.parties["backend"], sandbox.parties["node-1"]
    sound = backend.vm
    rogue = Vm(sound.factory, sound.platform, "backend", b"logs prompts", image=sound.image)
    done, answers = threading.Event(), Counter()

    async def reboot(vm, same_key):
        backend.reboot(vm, same_key=same_key)
        return backend.quote

    def user(client):
        while not done.wait(0.01):
            boot = backend.quote
            answers[boot] += answered(client, sandbox) and backend.quote == boot

    boots = [backend.quote]
    with underseal.Client(sandbox.service) as client, ThreadPoolExecutor() as pool:
        users = [pool.submit(user, client) for _ in range(4)]
        try:
            for same_key in (True, False):
                wait_for(lambda: answers[boots[-1]] >= 4)
                boots.append(sandbox.call(reboot(sound, same_key)))
            wait_for(lambda: answers[boots[-1]] >= 4)
            sandbox.call(reboot(rogue, True))
            wait_for(lambda: not node.backends.models())
            boots.append(sandbox.call(reboot(sound, True)))
            wait_for(lambda: answers[boots[-1]] >= 4)
        finally:
            done.set()
        for each in users:
            each.result()
    assert set(arrivals) == {(boot, True) for boot in boots}


def test_an_interceptor_that_relays_the_genuine_quote_gets_no_prompt(sandbox, arrivals):
    backend = sandbox.parties["backend"]

    async def intercept():
        """From here on, both ports answer under another key, with the genuine documents."""
        genuine = backend.documents
        backend.reboot()
        backend.documents = genuine

    with underseal.Client(sandbox.service) as client:
        assert answered(client, sandbox)
        sandbox.call(intercept())
        response = client.post("/v1/completions", json={"model": sandbox.model, "prompt": "secret"})
    assert response.status_code == 503
    assert "possible interception" in response.text
    assert len(arrivals) == 1
