"""The PrivateToken authentication scheme (RFC 9577, section 2)."""

import base64
import re

from underseal_core.errors import FormatError, TooLarge

_MAX_HEADER = 8192
_WORD = r"[\w!#$%&'*+.^`|~/-]++"
# RFC 9110, section 11: a parameter, or else a scheme. Peers leave base64's padding unquoted.
_PART = re.compile(
    rf'[ \t,]*+({_WORD})(?:[ \t]*+=[ \t]*+(?:"((?:[^"\\]|\\.)*+)"|([^\s,"]*+)))?', re.ASCII
)


def to_base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode()


def authorization(token: bytes) -> str:
    return f'PrivateToken token="{to_base64(token)}"'


def token_in(authorization: str) -> bytes:
    match _parse(authorization):
        case [{"token": token}]:
            return _from_base64(token)
    raise FormatError("the Authorization header does not hold one PrivateToken")


def www_authenticate(challenge: bytes, spki: bytes) -> str:
    return f'PrivateToken challenge="{to_base64(challenge)}", token-key="{to_base64(spki)}"'


def _parse(header: str) -> list[dict[str, str]]:
    """The parameters of each PrivateToken entry."""
    if len(header) > _MAX_HEADER:
        raise TooLarge(f"the authentication header is longer than {_MAX_HEADER:,} bytes")
    header, at = header.rstrip(" \t,"), 0
    entries: list[dict[str, str]] = []
    parameters: dict[str, str] = {}
    while at < len(header):
        part = _PART.match(header, at)
        if part is None:
            raise FormatError("the authentication header is malformed")
        at, name, value = part.end(), part[1].lower(), part[2] if part[3] is None else part[3]
        if value is None:
            parameters = {}
            if name == "privatetoken":
                entries.append(parameters)
        elif name in parameters:
            raise FormatError("the authentication header repeats a parameter")
        else:
            parameters[name] = re.sub(r"\\(.)", r"\1", value)
    return entries


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text, altchars=b"-_", validate=True)
    except ValueError:
        raise FormatError("the authentication header holds invalid base64url") from None
