"""Who may use the proxy: which addresses it listens on, its key, and which pages may call it."""

import base64
import hmac
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from urllib.parse import unquote

from underseal_core.errors import ConfigError, Refusal
from underseal_core.urls import is_loopback
from underseal_net.storage import files

KEY_PATH = "/key/"  # Ollama's clients send no key, but they keep a base URL's path.

_HOST = re.compile(r"(?:\[([0-9a-f:]+)\]|([a-z0-9.]+))(?::[0-9]{1,5})?")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(?:\[[0-9a-f:]+\]|[a-z0-9._-]+)(?::[0-9]{1,5})?")
_KEYED_TARGET = re.compile(rf"{KEY_PATH}([^/?]*)/?(.*)")


def read_key(path: Path) -> str:
    key = files.read(path, 4096).decode("utf-8-sig", "replace").strip()
    if not re.fullmatch("[!-~]+", key):
        raise ConfigError(
            f"{path}: must hold the key alone, in ASCII with no spaces, and be saved as UTF-8"
        )
    return key


def split_key(target: str) -> tuple[str | None, str]:
    """Returns the key at the start of a request's target, if any, and the target without it."""
    found = _KEYED_TARGET.fullmatch(target)
    return (unquote(found[1]), f"/{found[2]}") if found else (None, target)


class Access:
    def __init__(self, key: str | None = None, origins: Iterable[str] = ()) -> None:
        self.keyed = key is not None
        self._digest = _digest(key or "")
        self._origins = {_as_browsers_write(origin) for origin in origins}

    def allows_origin(self, headers: Mapping[str, str]) -> bool:
        return headers.get("origin") in self._origins

    def require_known_site(self, headers: Mapping[str, str]) -> None:
        """Refuses other sites' pages, which can call loopback and, by DNS rebinding, read it."""
        host = headers.get("host", "").lower()
        named = _HOST.fullmatch(host)
        if not self.keyed and not (named and is_loopback(named[1] or named[2])):
            raise Refusal(403, "foreign_host", "the Host header must name a loopback address")
        if self.allows_origin(headers):
            return
        own = (None, f"http://{host}", f"https://{host}")  # Another server may add TLS.
        # A page's GET, as for an image, has no Origin; but the browser says where it comes from.
        site = headers.get("sec-fetch-site", "none")
        if headers.get("origin") not in own or site not in ("none", "same-origin"):
            raise Refusal(
                403,
                "foreign_origin",
                "a web page may use this proxy only if --allow-origin names it; "
                "for the status page, type its address",
            )

    def require_key(self, headers: Mapping[str, str], in_path: str | None) -> None:
        """Takes the key in any one place, since an app may fill the others with a placeholder."""
        if not self.keyed:
            return
        offered = (in_path, headers.get("x-api-key"), _credential(headers.get("authorization", "")))
        if not any(hmac.compare_digest(_digest(key), self._digest) for key in offered if key):
            raise Refusal(
                401,
                "invalid_api_key",
                "give this proxy's key as the API key or, if the app sends none, "
                f"in its base URL: http://HOST:PORT{KEY_PATH}KEY",
            )


def _digest(key: str) -> bytes:
    """Hashes a key, so that the time of a comparison does not show its length either."""
    return sha256(key.encode()).digest()


def _credential(authorization: str) -> str | None:
    """Returns a bearer token, or the password that a browser asked for."""
    scheme, _, value = authorization.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).decode().partition(":")[2]
    return value.strip() if scheme.lower() == "bearer" else None


def _as_browsers_write(origin: str) -> str:
    written = origin.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(written):
        raise ConfigError(
            f"--allow-origin {origin!a} must be one origin with no path, like https://app.example"
        )
    return written.removesuffix({"http": ":80", "https": ":443"}.get(written.split(":")[0], ""))
