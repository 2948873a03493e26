"""The status page: three fixed files, and the facts that its script fills in as text."""

import time
from importlib.resources import files

from underseal import AsyncClient
from underseal._cli.proxy.server import Headers
from underseal_core.schema import to_json

_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
PATHS = (*_FILES, "/status.json")

# With no trusted types allowed, the browser itself refuses to read any string as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)


async def resource(client: AsyncClient, path: str) -> tuple[Headers, bytes]:
    if path not in _FILES:
        return [("content-type", "application/json")], await _facts(client)
    name, media_type = _FILES[path]
    headers = [
        ("content-type", f"{media_type}; charset=utf-8"),
        ("content-security-policy", _POLICY),
    ]
    return headers, files("underseal._cli.proxy").joinpath("page", name).read_bytes()


async def _facts(client: AsyncClient) -> bytes:
    """Challenges every node afresh, and returns the report and current releases as JSON."""
    report = await client.report()
    usable = any(node.ok for node in report.nodes)
    releases = (await client.manifest()).releases if usable else ()
    current = [release for release in releases if release.expires > time.time()]
    return to_json({"report": report, "releases": current})
