import pytest

from support.tokens import header, live
from underseal_core.errors import Refusal
from underseal_core.protocol.gateway_config import TokenConfig
from underseal_gateway.tokens import repeats
from underseal_gateway.tokens.redeemer import Redeemer, verified


@pytest.mark.parametrize("spent", [False, True])
async def test_only_tokens_that_were_not_spent_push_a_repeated_one_out(
    tmp_path, monkeypatch, spent
):
    monkeypatch.setattr(repeats, "MAX_REMEMBERED", 2)
    redeemer = Redeemer(TokenConfig(sqlite=str(tmp_path / "spent.sqlite")), None, "log")
    checking = redeemer.repeats.checking

    def refused(digest):
        try:
            with checking(digest):
                return False
        except Refusal:
            return True

    await redeemer.start()
    assert not any(refused(b"worn") for _ in range(repeats.FREE_CHECKS))
    with checking(b"worn"):
        for token in [verified(header(), live(0)) for _ in range(2)]:
            assert not refused(token.digest)
            if spent:
                await redeemer.spend(token)
        await redeemer.close()
        assert refused(b"worn") is spent
