"""Writes metrics in Prometheus's text format, and serves them with a health check."""

import socket
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

from underseal_core.errors import Refusal
from underseal_net.server.listener import Limits, serve

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def metric(
    name: str,
    meaning: str,
    value: float | Mapping[Any, float] | None,
    *labels: str,
) -> str:
    """Returns one metric's lines. It is a counter if `name` ends in `_total`, and else a gauge.

    With `labels`, `value` maps a label's text, or a tuple of them, to a number.
    A value of None leaves the metric out.
    """
    if value is None:
        return ""
    kind = "counter" if name.endswith("_total") else "gauge"
    lines = [f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"]
    if not isinstance(value, Mapping):
        return f"{lines[0]}{name} {float(value)}\n"
    for key, number in value.items():
        pairs = zip(labels, (key,) if isinstance(key, str) else key, strict=True)
        named = ",".join(f'{label}="{text.translate(_ESCAPES)}"' for label, text in pairs)
        lines.append(f"{name}{{{named}}} {float(number)}\n")
    return "".join(lines)


@asynccontextmanager
async def reporting(
    listen: str | socket.socket, collect: Callable[[], Iterable[str]], healthy: Callable[[], bool]
) -> AsyncIterator[str]:
    """Serves `/metrics` and `/healthz` on a listener of their own, and yields its address."""

    async def handle(request: web.BaseRequest) -> web.Response:
        if request.method not in ("GET", "HEAD") or request.path not in ("/metrics", "/healthz"):
            raise Refusal(404, "not_found", "only GET /metrics and GET /healthz are served here")
        if request.path == "/metrics":
            body = "".join(collect()).encode()
            return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})
        if not healthy():
            return web.Response(status=503, text="not_serving\n")
        return web.Response(text="ok\n")

    async with serve(handle, listen, limits=Limits(connections=32), drain_time=1) as listener:
        yield listener.url
