"""What an app may choose. Nothing here skips a check."""

import os
import ssl
from collections.abc import Callable, Sequence
from typing import TypedDict

ServicePath = str | os.PathLike[str]

DEFAULT_TIMEOUT = 600.0  # Models are slow; the official SDKs wait as long.


class Options(TypedDict, total=False):
    api_key: str | None  # For the token issuer alone. Default: UNDERSEAL_API_KEY.
    hold: bool  # Hold streams back whole, so that the relay sees no pace at all.
    cache: bool  # Let one node keep each conversation's cache, and so link its turns.
    trust_operator: bool  # Accept a service whose operator could read prompts, such as a SecretVM.
    trust_publisher: bool  # Accept a log that its publisher could fork unseen.
    trust_issuer: bool  # Keep no wallet, and fetch one token just before each prompt.
    witnesses: Sequence[str]  # The keys of witnesses that the app knows to be independent.
    allow_simulated: bool  # Accept simulated hardware behind a relay that is not on loopback.
    allow_shared_cache: bool  # Accept a model server that shares its prompt cache between users.
    model_aliases: Sequence[str]  # Each is "FROM=TO", where * in FROM is any text.
    on_wait: Callable[[str], object]  # Is told why a prompt waits for a token, on any thread.
    proxy: str | None  # For the hops to the relay and the issuer. Default: HTTPS_PROXY.
    tls: ssl.SSLContext  # For the same hops.
