"""Cloudflare's privacypass-ts as the client of our issuer, and as the issuer of our client."""

import asyncio
import subprocess

import httpx

from support.compose import LOG_KEY
from support.data import ROOT
from support.tokens import CHALLENGE, add_account, new_publisher, outcome, token_source
from underseal_core.protocol.gateway_config import TokenConfig
from underseal_core.protocol.token_keys import TokenKey, TokenKeys
from underseal_core.tokens import headers
from underseal_gateway.tokens.redeemer import Redeemer
from underseal_publisher.issuer.keys import rotate
from underseal_publisher.issuer.server import issuing

PEER = ["node", ROOT / ".cache/privacypass/peer.mjs"]


async def redeemed_twice(tokens, keys, directory):
    redeemer = Redeemer(TokenConfig(sqlite=str(directory / "spent.sqlite")), None, LOG_KEY)
    await redeemer.start()
    try:
        return [await outcome(redeemer, token, keys) for token in tokens * 2]
    finally:
        await redeemer.close()


async def test_their_client_gets_tokens_that_our_gateway_honours(tmp_path):
    publisher = new_publisher(tmp_path / "publisher")
    keys, api_key = rotate(publisher), add_account(publisher, "peer", 4)
    offer = headers.www_authenticate(keys.challenge, keys.keys[0].spki)
    async with issuing(publisher) as listener:
        command = [*PEER, "client", listener.url, api_key, offer]
        output = await asyncio.to_thread(subprocess.check_output, command, text=True)
    results = await redeemed_twice(output.splitlines(), keys, tmp_path)
    assert results == ["honoured"] * 4 + ["token_spent"] * 4


async def test_our_client_gets_tokens_from_their_issuer(tmp_path, monkeypatch):
    # Their issuer needs a fifth of a second for each token.
    monkeypatch.setattr("underseal._state.token_source.BATCH", 3)
    with subprocess.Popen([*PEER, "issuer"], stdout=subprocess.PIPE, text=True) as peer:
        try:
            url, spki = peer.stdout.readline().split()
            keys = TokenKeys(CHALLENGE, (TokenKey(bytes.fromhex(spki), 0),))
            source = token_source(url, "any", tmp_path)
            tokens = [source.take(keys) for _ in range(3)]
            forged = headers.authorization(headers.token_in(tokens[0])[:98] + bytes(256))
            statuses = [
                httpx.get(
                    f"{url}/origin", headers={"authorization": t}, trust_env=False
                ).status_code
                for t in (*tokens, forged)
            ]
        finally:
            peer.kill()
    assert statuses == [200, 200, 200, 401]
    assert await redeemed_twice(tokens, keys, tmp_path) == ["honoured"] * 3 + ["token_spent"] * 3
