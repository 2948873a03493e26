"""Token keys, tokens and a publisher with an issuer, for the tests of several components."""

import asyncio
import ssl
import time
from collections import Counter
from functools import cache
from typing import NamedTuple

from support.service import chat, message
from underseal._io.settings import ConnectionSettings
from underseal._state.issuer import Issuer
from underseal._state.token_source import TokenSource
from underseal_core.errors import Refusal
from underseal_core.protocol.token_keys import MIN_LIFETIME, TokenKey, TokenKeys
from underseal_core.tokens import headers, type2
from underseal_gateway.tokens.redeemer import verified
from underseal_publisher.issuer.accounts import Accounts
from underseal_publisher.issuer.keys import folder
from underseal_publisher.issuer.signer import BlindSigner, generate
from underseal_publisher.log.publisher import Publisher

CHALLENGE = type2.encode_challenge(b"issuer.example")
EPOCH = int(time.time()) - 10 * MIN_LIFETIME
_SIGNERS = {}


@cache
def key(serial):
    """Keys that follow each other as closely as they may, long ago."""
    while True:
        signer = BlindSigner(generate())
        made = TokenKey(type2.encode_key(signer.n), EPOCH + serial * MIN_LIFETIME, serial)
        if made.id[-1] not in {key_id[-1] for key_id in _SIGNERS}:
            _SIGNERS[made.id] = signer
            return made


def live(*serials, challenge=CHALLENGE):
    return TokenKeys(challenge, tuple(map(key, serials)))


def sign(token_key, request):
    return _SIGNERS[token_key.id].sign(type2.decode_request(request)[1])


def mint(serial=0, challenge=CHALLENGE):
    pending = type2.begin(key(serial), challenge)
    return pending.finalize(key(serial), sign(key(serial), pending.request))


def header(serial=0, challenge=CHALLENGE):
    return headers.authorization(mint(serial, challenge))


def new_publisher(directory, issuer="https://issuer.example"):
    return Publisher.create(
        directory, origin="log.example", relay="https://relay.example", nodes=["a"], issuer=issuer
    )


def token_source(url, api_key, directory):
    no_roots = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading them is slow.
    return TokenSource(Issuer(url, api_key, lambda: ConnectionSettings(no_roots, None)), directory)


def token_for(plan):
    """An Authorization value from a sandbox's issuer."""
    source = token_source(plan.url("issuer"), plan.api_key, None)
    return source.take(Publisher(plan.path("publisher")).manifest().tokens)


def prompt_with(token):
    return message(chat(), fields=[("content-type", "application/json"), ("authorization", token)])


async def redeem(redeemer, authorization, keys):
    await redeemer.spend(verified(authorization, keys))


async def outcome(redeemer, authorization, keys):
    try:
        await redeem(redeemer, authorization, keys)
    except Refusal as refusal:
        return refusal.code
    return "honoured"


class StoreContract:
    """What every spent store must do. `gateway()` gives a new, started Redeemer on one store."""

    async def test_a_token_is_honoured_once(self, gateway):
        redeemer, first, second = await gateway(), header(), header()
        results = [await outcome(redeemer, t, live(0)) for t in (first, first, second)]
        assert results == ["honoured", "token_spent", "honoured"]

    async def test_one_of_100_at_once_on_two_gateways(self, gateway):
        pair, token = [await gateway(), await gateway()], header()
        results = await asyncio.gather(*(outcome(r, token, live(0)) for r in pair * 50))
        assert Counter(results) == {"honoured": 1, "token_spent": 99}

    async def test_each_of_many_at_once_gets_its_own_result(self, gateway):
        redeemer, tokens = await gateway(), [header() for _ in range(20)]
        for token in tokens[::2]:
            await redeem(redeemer, token, live(0))
        results = await asyncio.gather(*(outcome(redeemer, t, live(0)) for t in tokens))
        assert results == ["token_spent", "honoured"] * 10

    async def test_a_rotation_keeps_the_rows_of_the_key_that_stays(self, gateway):
        redeemer, spent = await gateway(), header(0)
        await redeem(redeemer, spent, live(0))
        assert await outcome(redeemer, spent, live(1, 0)) == "token_spent"
        assert await outcome(redeemer, header(0), live(1, 0)) == "honoured"

    async def test_a_retired_key_loses_its_rows(self, gateway, rows):
        redeemer = await gateway()
        for serial in (0, 0, 0, 1):
            await redeem(redeemer, header(serial), live(1, 0))
        assert rows() == 4
        await redeem(redeemer, header(2), live(2, 1))
        assert rows() == 2

    async def test_a_lagging_gateway_refuses_a_key_whose_rows_are_gone(self, gateway):
        lagging, ahead, spent = await gateway(), await gateway(), header(0)
        await redeem(lagging, spent, live(1, 0))
        await redeem(ahead, header(2), live(2, 1))
        assert await outcome(lagging, spent, live(1, 0)) == "token_invalid"
        assert await outcome(lagging, header(1), live(1, 0)) == "honoured"
        assert [await lagging.works(keys) for keys in (live(1, 0), live(0))] == [True, False]

    async def test_a_lagging_gateway_drops_nothing_newer(self, gateway):
        ahead, spent = await gateway(), header(1)
        await redeem(ahead, spent, live(1, 0))
        await redeem((await gateway()), header(0), live(0))
        assert await outcome(ahead, spent, live(1, 0)) == "token_spent"
        assert await outcome(ahead, header(1), live(1, 0)) == "honoured"

    async def test_a_retired_key_never_comes_back(self, gateway):
        redeemer, spent = await gateway(), header(0)
        await redeem(redeemer, spent, live(0))
        await redeem(redeemer, header(2), live(2, 1))
        again = TokenKeys(CHALLENGE, (TokenKey(key(0).spki, key(3).not_before, 3), key(2)))
        assert await outcome(await gateway(), spent, again) == "token_invalid"

    async def test_another_service_on_the_store_retires_nothing(self, gateway):
        ours, other = await gateway(), type2.encode_challenge(b"other.example")
        await redeem(ours, header(0), live(0))
        await redeem((await gateway()), header(2, other), live(2, challenge=other))
        assert await outcome(ours, header(0), live(0)) == "honoured"

    async def test_another_log_with_the_same_issuer_retires_nothing(self, gateway):
        ours, theirs = await gateway(), await gateway(log_key="other.example+00000000+Ag==")
        await redeem(ours, header(0), live(0))
        await redeem(theirs, header(2), live(2, 1))
        assert await outcome(ours, header(0), live(0)) == "honoured"


class Challenge(NamedTuple):
    challenge: bytes
    token_key: bytes | None


def challenges_in(www_authenticate: str) -> list[Challenge]:
    """Reads the challenges of type 2. Underseal's own client takes its from the manifest."""
    found = []
    for parameters in headers._parse(www_authenticate):
        challenge = headers._from_base64(parameters.get("challenge", ""))
        if challenge.startswith(type2.TOKEN_TYPE):
            found.append(
                Challenge(challenge, headers._from_base64(parameters.get("token-key", "")) or None)
            )
    return found


def add_account(publisher, name, quota, days=None):
    with Accounts(folder(publisher)) as accounts:
        return accounts.add(name, quota, days)


def until(condition):
    while not condition():
        time.sleep(0.01)
