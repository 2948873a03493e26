"""The rule for every address that Underseal calls: HTTPS, except on loopback."""

from ipaddress import ip_address
from urllib.parse import urlsplit

from underseal_core.errors import ConfigError


class BadAddress(ConfigError, ValueError):
    """An address breaks the rule. As a `ValueError`, it gets its place in a record's file."""


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def host_of(url: str, what: str) -> str:
    """Returns the host of a plain http or https address, or raises `BadAddress`."""
    try:
        parts = urlsplit(url)
        usable = parts.port != 0 and parts.scheme in ("http", "https")
    except ValueError:
        usable = False
    # urlsplit forgives white space and backslashes, on which other parsers disagree with it.
    if not usable or not parts.hostname or any(not "!" <= c <= "~" or c in "\\?#" for c in url):
        raise BadAddress(f"{what} must be an address like https://host[:port][/path]")
    if "@" in parts.netloc:
        raise BadAddress(f"{what} must not hold a user name or password")
    return parts.hostname


def require_https(url: str, what: str) -> None:
    host = host_of(url, what)
    if urlsplit(url).scheme != "https" and not is_loopback(host):
        raise BadAddress(f"{what} must start with https://; plain http is for loopback only")
