"""The status page: fixed files, and the facts that its script fills in as text."""

import time
from importlib.resources import files
from typing import NamedTuple

from underseal import AsyncClient
from underseal._cli.proxy.findings import findings, tone_of
from underseal._cli.proxy.server import Headers
from underseal._options import DEFAULT_TIMEOUT
from underseal._report import Report
from underseal_core.errors import Error
from underseal_core.protocol.manifest import Manifest
from underseal_core.schema import to_json

_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/answer.js": ("answer.js", "text/javascript"),
}
PATHS = (*_FILES, "/status.json", "/latest.json")

# With no trusted types allowed, the browser itself refuses to read any string as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)


class _Check(NamedTuple):
    report: Report
    failure: Error | None
    manifest: Manifest | None
    models: list[dict[str, object]]  # Those that a node which passed serves.
    time: int


class StatusPage:
    def __init__(self, client: AsyncClient, *, keyed: bool) -> None:
        self._session = client._sessions.current()
        self._has_issuer = client._sessions.service.issuer is not None
        self._keyed = keyed
        self._check: _Check | None = None

    async def resource(self, path: str) -> tuple[Headers, bytes]:
        if path not in _FILES:
            facts = await self._facts(afresh=path == "/status.json")
            return [("content-type", "application/json")], to_json(facts)
        name, media_type = _FILES[path]
        headers = [
            ("content-type", f"{media_type}; charset=utf-8"),
            ("content-security-policy", _POLICY),
        ]
        return headers, files("underseal._cli.proxy").joinpath("page", name).read_bytes()

    async def _facts(self, *, afresh: bool) -> dict[str, object]:
        """Unless `afresh`, it sends nothing: what followed a prompt could be linked to it."""
        if afresh or self._check is None:
            self._check = await self._challenge()
        report, failure, manifest, models, checked = self._check
        supply = None
        if manifest and manifest.tokens:
            supply = await self._session.supply(manifest.tokens, fetch=afresh)
        found = findings(report, failure, supply, has_model=bool(models))
        releases = manifest.releases if manifest else ()
        return {
            "checked": checked,
            "findings": found,
            "can_ask": not failure and all(each.tone != "stopped" for each in found),
            "report": report,
            "tones": {
                node.name: [tone_of(check, failure) for check in node.checks]
                for node in report.nodes
            },
            "releases": [release for release in releases if release.expires > time.time()],
            "models": models,
            "tokens": supply and {"left": supply.left},
            "issuer": self._has_issuer,
            "keyed": self._keyed,
        }

    async def _challenge(self) -> _Check:
        report, failure = await self._session.report(DEFAULT_TIMEOUT)
        manifest, models = (None, []) if failure else self._session.on_offer()
        chat = {m.name: not m.abilities or "chat" in m.abilities for m in models}
        offered = [{"name": name, "chat": chats} for name, chats in chat.items()]
        return _Check(report, failure, manifest, offered, int(time.time()))
