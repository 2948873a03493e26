"""The Privacy Pass issuer: it knows accounts and signs blindly, so it cannot know their tokens."""

import time

from underseal_core.protocol.token_keys import TokenKeys
from underseal_publisher.issuer import keys
from underseal_publisher.issuer.accounts import Accounts
from underseal_publisher.issuer.server import running
from underseal_publisher.log.publisher import Publisher

__all__ = ["add_account", "rotate", "running"]


def rotate(publisher: Publisher, now: int | None = None) -> TokenKeys:
    """Publishes the first key, or the next."""
    return keys.rotate(publisher, int(time.time()) if now is None else now)


def add_account(publisher: Publisher, name: str, quota: int, days: int | None = None) -> str:
    """Returns the account's API key."""
    with Accounts(keys.folder(publisher)) as accounts:
        return accounts.add(name, quota, days)
