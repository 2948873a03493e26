"""What the operator supplies and nothing measures: a closed list, of which none can harm a user.

The certificate and key secure only the relay's hop, which carries sealed bytes. The credential is
only compared. `tokens.valkey_store` sends the store's password to nothing but a store.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from ssl import SSLContext
from typing import Literal, NamedTuple

from underseal_core.errors import ConfigError
from underseal_core.protocol import gateway_config as names
from underseal_core.protocol.gateway_config import GatewayConfig
from underseal_core.schema import Record, from_toml
from underseal_core.urls import is_loopback
from underseal_net.server import certificates, credentials, tls_context
from underseal_net.storage import files

MAX_USER_CONFIG = 64 << 10


class UserConfig(Record):
    """The file that a dstack host supplies."""

    version: Literal[1]
    tls_certificate: str = ""
    tls_key: str = ""
    relay_credential: str = ""
    spent_store: str = ""


_VARIABLES = {
    "tls_certificate": names.ENV_TLS_CERTIFICATE,
    "tls_key": names.ENV_TLS_KEY,
    "relay_credential": names.ENV_RELAY_CREDENTIAL,
    "spent_store": names.ENV_SPENT_STORE,
}


def read(
    config: GatewayConfig, environment: Mapping[str, str], user_config: Path
) -> dict[str, str]:
    """Returns the settings that are set, each under its variable's name.

    On dstack they come from `user_config` alone, and elsewhere from `environment` alone.
    """
    if config.hardware.provider == "dstack":
        supplied = _load(user_config)
        if config.tokens and (config.tokens.sqlite or not supplied.spent_store):
            raise ConfigError(
                "dstack erases the disk at each boot, and spent tokens must outlive that: "
                f"use no tokens.sqlite, and set spent_store in {user_config}"
            )
        environment = {name: getattr(supplied, key) for key, name in _VARIABLES.items()}
    # Compose makes an unset variable an empty one.
    return {name: environment[name] for name in names.UNMEASURED if environment.get(name)}


class Hop(NamedTuple):
    """What secures the relay's hop."""

    tls: SSLContext | None
    expires: int | None  # When its certificate does.
    authorizations: tuple[bytes, ...]  # Any of them lets a relay in. With none, anyone may ask.


def hop(listen: str, given: Mapping[str, str]) -> Hop:
    """Checks the settings for TLS and the credential. Only on loopback may they be left out."""
    exposed = not is_loopback(listen.rpartition(":")[0].strip("[]"))
    certificate = given.get(names.ENV_TLS_CERTIFICATE, "").encode(errors="replace")
    key = given.get(names.ENV_TLS_KEY, "").encode(errors="replace")
    tls = expires = None
    if certificate and key:
        tls, expires = (
            tls_context(certificate, key, resumable=True),
            certificates.expiry(certificate),
        )
    elif certificate or key or exposed:
        raise ConfigError(
            f"set both {names.ENV_TLS_CERTIFICATE} and {names.ENV_TLS_KEY} to PEM text "
            "(on dstack, tls_certificate and tls_key); plain HTTP is for loopback only"
        )
    return Hop(tls, expires, _authorizations(given.get(names.ENV_RELAY_CREDENTIAL), exposed))


def _authorizations(text: str | None, exposed: bool) -> tuple[bytes, ...]:
    what, anyone = f"{names.ENV_RELAY_CREDENTIAL} (on dstack, relay_credential)", credentials.ANYONE
    if text is None and exposed:
        raise ConfigError(
            f"set {what} to the relay's credential, or to the word {anyone} to serve all who "
            "can reach this node, with no relay's rate limit"
        )
    try:
        words = credentials.read(text or anyone)
    except ConfigError as error:
        raise ConfigError(f"{what}: {error}") from None
    if words == [anyone]:
        return ()
    if anyone in words:
        raise ConfigError(f"{what}: give either credentials or the word {anyone}, not both")
    return tuple(credentials.authorization(word).encode() for word in words)


def _load(path: Path) -> UserConfig:
    data = files.read(path, MAX_USER_CONFIG)
    try:
        return from_toml(data, UserConfig, "")
    except ConfigError as error:
        problem = _problem(str(error))
    raise ConfigError(
        f"{path}: {problem}; it takes version = 1 and, as text, any of {', '.join(_VARIABLES)}"
    )


def _problem(message: str) -> str:
    """Keeps the cause and the place of a parser's message, which can also quote a secret."""
    if message.startswith(": not UTF-8"):
        return "not UTF-8 text"
    if message.startswith(": not valid TOML"):
        place = re.search(r" \(at (line \d+, column \d+|end of document)\)\Z", message)
        return "not valid TOML" + (place[0] if place else "")
    for key in UserConfig.__struct_fields__:
        if message.startswith((f": {key}:", f": Object missing required field `{key}`")):
            return f"{key} is missing or wrong"
    return "it has an unknown key"
