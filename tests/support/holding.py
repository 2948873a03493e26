"""What every spent store must do for a token that an upload holds."""

from support.tokens import header, live, outcome, redeem
from underseal_core.errors import Refusal


async def held(redeemer, authorization, keys):
    try:
        async with redeemer.holding(authorization, keys):
            return "held"
    except Refusal as refusal:
        return refusal.code


class HoldingContract:
    async def test_holding_a_token_does_not_spend_it(self, gateway, rows):
        redeemer, token = await gateway(), header()
        async with redeemer.holding(token, live(0)):
            assert await held(redeemer, token, live(0)) == "token_spent"
            assert await held(redeemer, header(), live(0)) == "held"
        assert await held(redeemer, token, live(0)) == "held"
        assert rows() == 0
        assert await outcome(redeemer, token, live(0)) == "honoured"

    async def test_a_token_spent_or_retired_elsewhere_cannot_be_held(self, gateway):
        here, elsewhere, token = await gateway(), await gateway(), header(0)
        await redeem(elsewhere, token, live(1, 0))
        assert await held(here, token, live(1, 0)) == "token_spent"
        assert await held(here, header(0), live(1, 0)) == "held"
        await redeem(elsewhere, header(2), live(2, 1))
        assert await held(here, token, live(1, 0)) == "token_invalid"
