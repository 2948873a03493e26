"""Tokens from the command line to the gateway, in a whole service."""

import pytest
from typer.testing import CliRunner

import underseal
from support.service import CHAT, chat, prompts
from underseal.cli import app
from underseal_core.errors import ConfigError, QuotaExhausted
from underseal_publisher import issuer
from underseal_sandbox import Sandbox


@pytest.fixture(scope="module")
def paid():
    with Sandbox(tokens=True, relay_rate=0) as sandbox:
        yield sandbox


def tokens(sandbox, *arguments):
    return CliRunner().invoke(app, ["tokens", "--service", str(sandbox.service), *arguments])


def test_a_filled_wallet_serves_prompts_without_the_issuer(paid, monkeypatch):
    assert tokens(paid).stdout == "Tokens in the wallet: 0\n"
    monkeypatch.setenv("UNDERSEAL_API_KEY", paid.api_key)
    assert tokens(paid, "--fill", "40").stdout == "Tokens in the wallet: 64\n"
    before = len(prompts(paid))
    paid.stop("issuer")
    try:
        with underseal.Client(paid.service) as client:
            assert [client.post(CHAT, json=chat()).status_code for _ in range(3)] == [200] * 3
    finally:
        paid.start("issuer")
    assert len(prompts(paid)) == before + 3
    assert tokens(paid).stdout == "Tokens in the wallet: 61\n"
    for seen in paid.parties["model"].received:
        assert "PrivateToken" not in repr(seen)
        assert paid.api_key not in repr(seen)


def test_a_quota_that_ends_keeps_what_it_gave(paid, monkeypatch):
    monkeypatch.setenv("UNDERSEAL_API_KEY", issuer.add_account(paid.publisher, "small", 2))
    result = tokens(paid, "--fill", "10")
    assert (result.stdout, type(result.exception)) == ("Tokens in the wallet: 2\n", QuotaExhausted)
    with underseal.Client(paid.service) as client:
        assert [client.post(CHAT, json=chat()).status_code for _ in range(2)] == [200] * 2
        with pytest.raises(QuotaExhausted):
            client.post(CHAT, json=chat())


def test_a_service_without_tokens_says_so(shared):
    error = tokens(shared).exception
    assert (type(error), "no token issuer" in str(error)) == (ConfigError, True)
