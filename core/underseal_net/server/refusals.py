"""The refusals that any server may give, and their form on the wire."""

from collections.abc import Mapping
from enum import StrEnum, auto
from http.client import responses

from aiohttp import web

from underseal_core.errors import Refusal
from underseal_core.ohttp import media
from underseal_core.schema import to_json


class ServerCode(StrEnum):
    BAD_REQUEST = auto()
    REQUEST_TIMEOUT = auto()
    TOO_LARGE = auto()
    OVERLOADED = auto()
    INTERNAL_ERROR = auto()


BUSY = Refusal(503, ServerCode.OVERLOADED, "the server has too many requests in flight")
MALFORMED = Refusal(
    400, ServerCode.BAD_REQUEST, "the request is not valid HTTP/1.1, or its head too large"
)
FAILED = Refusal(500, ServerCode.INTERNAL_ERROR, "the server failed")


def problem(refusal: Refusal, headers: Mapping[str, str] | None = None) -> web.Response:
    """Makes the RFC 9457 answer for a refusal, in the clear."""
    status = refusal.status
    document = {
        "title": responses.get(status, "Error"),
        "status": status,
        "code": refusal.code,
        "detail": refusal.message,
    }
    fields = {"Content-Type": media.PROBLEM, "Cache-Control": "no-store", **(headers or {})}
    return web.Response(status=status, body=to_json(document), headers=fields)
