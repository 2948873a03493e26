"""The credential by which a gateway knows its relay. Both sides read it here, and so alike."""

import re

from underseal_core.errors import ConfigError

ANYONE = "anyone"  # In place of a credential, it says that the gateway asks for none.


def read(text: str) -> list[str]:
    """Returns the credentials in `text`, without the spaces and byte order marks of their files."""
    words = text.replace("\ufeff", " ").split()
    if not words or not all(re.fullmatch(r"[!-~]{1,1024}", word) for word in words):
        raise ConfigError(
            "a credential is one word of up to 1,024 ASCII characters, saved as UTF-8; "
            "`openssl rand -hex 32` makes one"
        )
    return words


def authorization(credential: str) -> str:
    return f"Bearer {credential}"
