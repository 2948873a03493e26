"""A conversation's cache on the real servers, by their own counts of the tokens that they read."""

import itertools
import random

import pytest

import underseal
from servers import real
from support.service import CHAT, Standard, message, on_loop, wait_until
from underseal._session import leases
from underseal_core.protocol import cache

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.parametrize("server", ["llama.cpp", "vllm"], indirect=True),
]

LONG = 1000  # The opening has more tokens than this,
SHORT = 80  # and a turn fewer than this, with the rest of one of vLLM's blocks.
_NUMBERS = itertools.count()


class Talk:
    """A conversation whose opening no earlier test has sent."""

    def __init__(self, path=CHAT):
        words = random.Random(0).choices(["sea", "light", "keeper", "storm", "boat"], k=LONG + 50)
        self.opening, self.path = " ".join([f"{next(_NUMBERS)}.", *words]), path

    def turn(self, number):
        texts = [self.opening, *["Yes.", "Go on."] * (number - 1)]
        said = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
        asked = {"model": real.MODEL, "temperature": 0}  # A random token may be no UTF-8.
        if self.path == "/v1/responses":
            return asked | {"input": said, "max_output_tokens": 2}
        return asked | {"messages": said, "max_tokens": 2}


def total(server):
    if server.name == "llama.cpp":
        return server.metric("llamacpp:prompt_tokens_total")
    asked, found = (server.metric(f"vllm:prefix_cache_{n}_total") for n in ("queries", "hits"))
    return asked - found


def reading(server, send):
    before = total(server)
    send()
    wait_until(lambda: total(server) > before)
    return total(server) - before


def answered(response):
    assert response.status_code == 200, response.text


def read(server, client, talk, number):
    return reading(server, lambda: answered(client.post(talk.path, json=talk.turn(number))))


@pytest.fixture
def client(service, monkeypatch):
    monkeypatch.setattr(leases, "CLOSING", 60)  # A busy machine must not run out of it.
    with underseal.Client(service.service, cache=True) as client:
        yield client


@pytest.mark.parametrize("path", cache.KEPT["vllm"])
def test_later_turns_read_only_what_is_new(server, client, path):
    talk = Talk(path)
    first, *later = (read(server, client, talk, number) for number in (1, 2, 3))
    assert first > LONG
    assert max(later) < SHORT if path in cache.KEPT[server.name] else min(later) > LONG


@pytest.mark.parametrize("asks", [True, False])
def test_a_second_user_with_the_same_text_gains_nothing(server, service, client, asks):
    talk = Talk()
    assert read(server, client, talk, 1) > LONG
    with underseal.Client(service.service, cache=asks) as other:
        assert read(server, other, talk, 1) > LONG
    assert read(server, client, talk, 2) < SHORT


def test_a_second_user_gains_nothing_in_the_first_ones_slot_or_on_another_route(
    server, service, client
):
    talk = Talk()
    for number in range(real.SLOTS + 1):  # Each slot then holds the text, and is taken over.
        asked = talk.turn(1) | {"user": f"{number}"}
        assert reading(server, lambda asked=asked: answered(client.post(CHAT, json=asked))) > LONG
    for talk.path in ("/v1/responses", "/v1/messages"):
        with underseal.Client(service.service, cache=True) as other:
            assert read(server, other, talk, 1) > LONG


def test_conversations_that_take_turns_each_keep_their_cache(server, client):
    talks = [Talk() for _ in range(real.SLOTS - 1)]
    assert min(read(server, client, talk, 1) for talk in talks) > LONG
    assert max(read(server, client, talk, n) for n in (2, 3) for talk in talks) < SHORT


def in_slot(server, number, asked):
    """Returns how much of a prompt llama.cpp has in a slot, to one who can ask it directly."""
    probe = asked | {"id_slot": number, "cache_prompt": True}
    return server.http.post(CHAT, json=probe).json()["timings"]["cache_n"]


@pytest.mark.parametrize("ending", ["close", "idle", "key"])
def test_nothing_is_reusable_after_the_lease(server, service, client, ending):
    talk, node, gateway = Talk(), service.parties["node-1"], Standard(service)
    read(server, client, talk, 1)
    ((handle, lease),) = node.leases._live.items()

    def with_the_handle(number):
        asked = message(talk.turn(number), fields=((cache.FIELD, handle.hex()),))
        return reading(server, lambda: gateway.ask(asked))

    assert with_the_handle(2) < SHORT
    wait_until(lambda: not lease.running)
    seats = node.backends.seats.get(real.MODEL)
    slot = seats and next(slot for slot in seats.slots if slot.owner is lease)
    assert not slot or in_slot(server, slot.number, talk.turn(2)) > LONG

    if ending == "close":
        client.close()
    elif ending == "idle":
        lease.used -= cache.IDLE
    else:
        on_loop(service, node.keys.replace)
    wait_until(lambda: lease.ended and not (slot and (slot.dirty or slot.erasing)))
    assert not slot or in_slot(server, slot.number, talk.turn(2)) <= 1
    assert with_the_handle(3) > LONG
