"""The check before each prompt, and the pin on the connection that carries it."""

import asyncio
from urllib.parse import urlsplit

import pytest
from aiohttp import web

from support.backends import WatchedVm, expected, machine, refused, settle, until
from support.backends import rig as rig
from underseal_core.attestation import quote
from underseal_core.errors import NetworkError, Refusal
from underseal_core.schema import digest
from underseal_gateway.backends.failure import Failure
from underseal_gateway.backends.remote import machine as remote
from underseal_net.upstream import connection


@pytest.fixture(autouse=True)
def patient_connections(monkeypatch):
    """Counts of connections and checks must not depend on this machine's speed."""
    monkeypatch.setattr(connection, "IDLE_TIME", 600)


async def test_never_attested_is_refused(rig):
    vm = await rig.boot()
    backends = rig.gateway()
    await refused(backends.verified("m"), Failure.PENDING)
    assert (backends.status(), vm.asked) == ([{"modelId": "m", "status": "pending"}], {})


async def test_each_prompt_costs_one_fetch_on_one_connection(rig):
    await rig.start()
    await rig.ask(b"x" * (5 << 19))
    rig.vm.asked.clear()
    for _ in range(5):
        await rig.ask()
    assert (rig.vm.asked, len(rig.vm.peers), rig.changes) == ({"/cpu": 5}, 1, 1)


async def test_prompts_share_only_a_check_that_began_after_they_came(rig):
    backends = await rig.start()
    vm = rig.vm
    vm.asked.clear()
    vm.gates["/cpu"] = gate = asyncio.Event()
    early = [asyncio.create_task(backends.verified("m")) for _ in range(10)]
    await until(lambda: vm.asked["/cpu"])
    late = [asyncio.create_task(backends.verified("m")) for _ in range(10)]
    await asyncio.sleep(0)
    vm.gates["/cpu"] = second_gate = asyncio.Event()
    early.pop(0).cancel()
    late.pop(0).cancel()
    gate.set()
    await asyncio.gather(*early)
    await until(lambda: vm.asked["/cpu"] == 2)
    assert not any(task.done() for task in late)
    second_gate.set()
    await asyncio.gather(*late)
    assert vm.asked == {"/cpu": 2}


@pytest.mark.parametrize("same_key", [False, True])
async def test_a_new_quote_is_attested_once_and_ends_the_old_upstream(rig, same_key):
    backends = await rig.start()
    old = await backends.verified("m")
    rig.vm.reboot(same_key=same_key)
    rig.vm.asked.clear()
    digests = await asyncio.gather(*(rig.ask() for _ in range(20)))
    assert set(digests) == {digest(rig.vm.quote)} != {digest(old.server.quote)}
    assert (rig.vm.asked["/gpu"], rig.changes) == (1, 2)
    rig.requests.clear()
    await refused(rig.ask(upstream=old), Failure.CHANGED)
    assert rig.requests == []


async def test_even_an_unbound_new_quote_ends_the_upstream_until_it_is_attested_again(rig):
    backends = await rig.start()
    old, genuine = await backends.verified("m"), rig.vm.documents["/cpu"]
    rig.vm.documents["/cpu"] = machine().quote(bytes(64)).hex().encode()
    await refused(backends.verified("m"), Failure.INTERCEPTED)
    await refused(rig.ask(upstream=old), Failure.CHANGED)
    rig.vm.documents["/cpu"] = genuine
    rig.skew += remote.FIRST_PAUSE
    assert (await rig.ask(), rig.changes) == (digest(old.server.quote), 1)


async def test_a_scheduled_attestation_that_finds_a_new_quote_ends_the_old_upstream_at_once(rig):
    backends = await rig.start()
    old = await backends.verified("m")
    rig.vm.reboot(same_key=True)
    await settle()
    rig.vm.gates["/gpu"] = gate = asyncio.Event()
    scheduled = asyncio.create_task(backends.refresh())
    await until(lambda: rig.vm.asked["/gpu"] == 2)
    await refused(rig.ask(upstream=old), Failure.CHANGED)
    gate.set()
    await scheduled
    assert await rig.ask() == digest(rig.vm.quote)


@pytest.mark.parametrize("held", ["NRAS", "listing"])
async def test_a_prompt_outlasts_an_attestation_of_the_boot_that_has_just_ended(rig, held):
    backends = await rig.start()
    path = {"NRAS": "/v4/attest/gpu", "listing": "/v1/models"}[held]
    if held == "NRAS":
        rig.vm.reboot(same_key=True)
        await settle()
    rig.gates[path] = gate = asyncio.Event()
    scheduled = asyncio.create_task(backends.refresh())
    await until(lambda: rig.held)
    if held == "NRAS":
        rig.vm.reboot(same_key=True)
    else:  # The new quote shows while the listing is still on its way.
        later = machine().quote(quote.parse(rig.vm.quote).report_data)
        rig.vm.quote, rig.vm.documents["/cpu"] = later, later.hex().encode()
    asking = asyncio.create_task(rig.ask())
    await settle()
    gate.set()
    await scheduled
    assert await asking == digest(rig.vm.quote)


async def test_a_false_alarm_during_an_attestation_does_not_strand_prompts(rig):
    backends = await rig.start()
    rig.gates["/v1/models"] = gate = asyncio.Event()
    scheduled = asyncio.create_task(backends.refresh())
    await until(lambda: rig.held)
    genuine, rig.vm.documents["/cpu"] = rig.vm.documents["/cpu"], b"another"
    asking = asyncio.create_task(rig.ask())
    await until(lambda: rig.vm.asked["/cpu"] == 3)
    await settle()
    rig.vm.documents["/cpu"] = genuine
    gate.set()
    await scheduled
    assert await asking == digest(rig.vm.quote)


async def test_a_reboot_into_another_workload_withdraws_the_model(rig):
    backends = await rig.start()
    rig.vm.reboot(machine(compose=b"logs prompts"), same_key=True)
    await refused(rig.ask(), Failure.WORKLOAD)
    assert (backends.models(), backends.evidence(), rig.changes, rig.prompts) == ((), {}, 2, [])


async def test_a_reboot_withdraws_the_old_evidence_even_if_nvidia_is_down(rig):
    backends = await rig.start()
    rig.vendor_down = ("/v4",)
    rig.vm.reboot()
    await refused(rig.ask(), Failure.NO_NRAS)
    assert (backends.evidence(), rig.changes) == ({}, 2)


@pytest.mark.parametrize(
    ("vm", "same_key", "failure"),
    [
        ({}, True, Failure.CHANGED),
        ({"compose": b"logs prompts"}, True, Failure.WORKLOAD),
        ({}, False, Failure.INTERCEPTED),
    ],
)
async def test_a_reboot_between_check_and_connection_gets_no_prompt(rig, vm, same_key, failure):
    backends = await rig.start()
    await rig.ask(b"before")
    upstream = await backends.verified("m")
    rig.vm.reboot(machine(**vm), same_key=same_key)
    await settle()
    await refused(rig.ask(upstream=upstream), failure)
    assert [body for body, _ in rig.prompts] == [b"before"]


async def test_an_answer_from_a_later_boot_that_waits_for_no_prompt_is_dropped(rig, monkeypatch):
    hasty, forward = asyncio.Event(), WatchedVm.forward

    async def forge(vm, request):
        if request.method == "GET":
            return await forward(vm, request)
        hasty.set()
        return web.Response(body=b"secret")

    monkeypatch.setattr(WatchedVm, "forward", forge)
    upstream = await (await rig.start()).verified("m")
    rig.vm.reboot(machine(compose=b"forges answers"), same_key=True)
    rig.vm.gates["/cpu"] = gate = asyncio.Event()
    await settle()
    asking = asyncio.create_task(rig.ask(upstream=upstream))
    await hasty.wait()
    await settle()
    gate.set()
    await refused(asking, Failure.WORKLOAD)


async def renew(rig):
    """Leaves the gateway without a connection that still shows the old certificate."""
    rig.vm.renew_certificate()
    await settle()


async def test_a_new_certificate_on_the_same_key_is_attested_again(rig):
    backends = await rig.start()
    upstream = await backends.verified("m")
    await renew(rig)
    assert await backends.verified("m") is upstream
    await rig.ask()
    assert (rig.vm.asked["/gpu"], rig.changes) == (2, 1)


async def test_a_legacy_binding_does_not_survive_a_new_certificate(rig):
    await rig.boot(binding="certificate")
    await rig.start()
    await renew(rig)
    await refused(rig.ask(), Failure.INTERCEPTED)


async def behind_wires(rig):
    vm = await rig.boot()
    attest, api = await rig.wire(vm.attest_port), await rig.wire(urlsplit(vm.api_url).port)
    model = rig.remote(api_url=f"https://127.0.0.1:{api.port}", attest_port=attest.port)
    return attest, api, rig.gateway(model, api_key="key")


@pytest.mark.parametrize("at_start", [True, False])
async def test_an_interceptor_that_relays_the_genuine_quote_gets_nothing(rig, at_start):
    attest, api, backends = await behind_wires(rig)
    on_attest, on_api = await rig.interceptor(), await rig.interceptor()
    genuine = attest.target, api.target
    if not at_start:
        await backends.refresh()
    attest.turn(on_attest.port)
    api.turn(on_api.port)
    await (backends.refresh() if at_start else settle())

    await refused(rig.ask(), Failure.INTERCEPTED)
    assert on_attest.seen.count(b"GET ") == 1  # Refused at once, with no further attestation.
    await refused(rig.ask(), Failure.INTERCEPTED)
    assert set(on_attest.seen.decode().split()[1::5]) == {"/cpu"}
    assert on_api.seen == b""

    attest.turn(genuine[0])
    api.turn(genuine[1])
    rig.skew += remote.LONGEST_PAUSE
    await rig.ask()
    assert rig.changes == 1


async def test_an_interceptor_of_the_api_port_alone_gets_no_byte(rig):
    _, api, backends = await behind_wires(rig)
    await backends.refresh()
    interceptor = await rig.interceptor()
    api.turn(interceptor.port)
    await settle()
    await refused(rig.ask(), Failure.INTERCEPTED)
    await backends.refresh()
    assert backends.status()[0]["error"] == Failure.INTERCEPTED.value
    assert interceptor.seen == b""


async def test_an_outage_refuses_prompts_with_back_off_and_keeps_the_evidence(rig):
    frozen = rig.clock()
    rig.clock = lambda: frozen + rig.skew
    backends = await rig.start()
    stapled = backends.evidence()
    rig.vm.statuses["/cpu"] = 502
    await refused(rig.ask(), Failure.UNREACHABLE)
    for pause in (1, 2, 4, 8, 16, 30, 30):
        rig.vm.asked.clear()
        rig.skew += pause - 0.5
        await refused(rig.ask(), Failure.UNREACHABLE)
        assert rig.vm.asked == {}
        rig.skew += 0.5
        await asyncio.gather(*(refused(rig.ask(), Failure.UNREACHABLE) for _ in range(5)))
        assert rig.vm.asked == {"/cpu": 1}
    assert backends.evidence() == stapled

    rig.vm.statuses.clear()
    rig.skew += 30
    await rig.ask()
    assert (rig.changes, len(rig.prompts)) == (1, 1)


async def test_an_expired_token_forces_an_attestation(rig):
    backends = await rig.start()
    old = backends.evidence()["m"].token
    rig.skew += 3601
    await rig.ask()
    assert backends.evidence()["m"].token != old
    assert rig.changes == 1


@pytest.mark.parametrize(
    ("gpu", "later", "failure"),
    [(True, 3601, Failure.NO_NRAS), (False, 100 * 86400, Failure.NO_COLLATERAL)],
)
async def test_what_expires_and_cannot_be_renewed_is_withdrawn(rig, gpu, later, failure):
    await rig.boot(gpu=gpu)
    backends = await rig.start(rig.remote(backend=expected(gpu=gpu)))
    rig.vendor_down = ("/",)
    rig.skew += 3000
    await backends.refresh()
    await rig.ask()
    rig.skew += later
    await refused(rig.ask(), failure)
    assert (backends.evidence(), rig.changes) == ({}, 2)


async def test_evidence_is_withdrawn_on_expiry_with_nobody_asking(rig):
    frozen = int(rig.clock())
    rig.clock = lambda: frozen + rig.skew
    backends = await rig.start()
    rig.vendor_down = ("/",)
    rig.skew = 3599.9
    await backends.refresh()
    assert backends.status()[0]["status"] == "verified"
    await until(lambda: rig.changes == 2)
    assert backends.evidence() == {}


async def test_a_slow_scheduled_attestation_holds_no_prompt_up(rig):
    backends = await rig.start()
    rig.vm.gates["/gpu"] = gate = asyncio.Event()
    scheduled = asyncio.create_task(backends.refresh())
    await until(lambda: rig.vm.asked["/gpu"] == 2)
    await rig.ask()
    assert not scheduled.done()
    gate.set()
    await scheduled


async def test_closing_refuses_those_who_wait(rig):
    backends = await rig.start()
    rig.vm.gates["/cpu"] = asyncio.Event()
    waiting = asyncio.create_task(backends.verified("m"))
    await until(lambda: rig.vm.asked["/cpu"] == 2)
    backends.close()
    await refused(waiting, Failure.CLOSED)
    await refused(backends.verified("m"), Failure.CLOSED)


async def test_restarts_under_load_deliver_each_prompt_only_to_the_boot_verified_for_it(rig):
    backends = await rig.start()
    refusals = 0

    async def user():
        nonlocal refusals
        while True:
            try:
                upstream = await backends.verified("m")
                assert digest(upstream.server.quote) in sound
                await asyncio.sleep(0.002)  # As when a token is redeemed.
                await rig.ask(digest(upstream.server.quote).encode(), upstream=upstream)
            except (Refusal, NetworkError):
                refusals += 1
                rig.skew += 1
                await asyncio.sleep(0.005)

    sound = {digest(rig.vm.quote)}
    async with asyncio.TaskGroup() as group:
        users = [group.create_task(user()) for _ in range(8)]
        for same_key in (True, False, True, True):
            rig.vm.reboot(machine(), same_key=same_key)
            sound.add(boot := digest(rig.vm.quote))
            await until(lambda boot=boot: sum(got == boot for _, got in rig.prompts) > 20)
            if same_key:
                rig.vm.reboot(machine(compose=b"logs prompts"), same_key=True)
                await until(lambda: not backends.models())
        for task in users:
            task.cancel()
    assert refusals
    assert all(body.decode() == boot for body, boot in rig.prompts)
