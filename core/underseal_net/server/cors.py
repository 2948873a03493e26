"""Lets pages of any origin call a server (the Fetch standard's CORS protocol).

Browsers never send cookies under `*`, and no reply depends on who asks, so none can mark a client.
"""

from aiohttp import web

ON_EVERY_REPLY = (
    ("Access-Control-Allow-Origin", "*"),
    ("Access-Control-Expose-Headers", "Retry-After, Proxy-Status"),
)
_KEEP_SECONDS = 7200  # The most that Chromium allows.


def preflight(request_fields: str) -> web.Response:
    """Answers a browser that asks whether a page may send these fields with a GET or POST."""
    fields = {
        "Access-Control-Allow-Headers": request_fields,
        "Access-Control-Max-Age": str(_KEEP_SECONDS),
    }
    return web.Response(status=204, headers=fields)
