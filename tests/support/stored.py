"""What tests of several stores read from a copy of `stored/10234b1`."""

import time

from underseal._state.wallet import Wallet
from underseal_core.tokens import headers
from underseal_publisher.log.publisher import Publisher


def stored_tokens(stored):
    """Returns the live keys, and the wallet's two tokens as a request carries them."""
    live = Publisher(stored / "publisher").manifest().tokens
    wallet = Wallet(stored / "wallet", live, lambda: int(time.time()))
    return live, [headers.authorization(wallet.take()) for _ in range(2)]
