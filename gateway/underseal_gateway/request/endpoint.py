"""The gateway outside the seal: its few routes, and opening what is posted to one of them."""

import hmac

from aiohttp import web

from underseal_core.errors import FormatError, Refusal, TooLarge, WrongKey
from underseal_core.ohttp import media
from underseal_core.protocol import challenge
from underseal_core.protocol.constants import GATEWAY_PATH, MAX_SEALED_REQUEST, Code
from underseal_core.schema import to_json
from underseal_gateway.monitoring.metrics import ANSWERED, CHALLENGE, Metrics
from underseal_gateway.monitoring.vitals import Vitals
from underseal_gateway.node import GatewayNode
from underseal_gateway.request.admission import Admission
from underseal_gateway.request.exchange import InnerExchange
from underseal_gateway.request.intake import Intake
from underseal_gateway.request.memory import Budget, Share
from underseal_gateway.request.reply import SealedReply
from underseal_gateway.request.ticker import Ticker
from underseal_net import server
from underseal_net.server.metrics import CONTENT_TYPE

_CHUNKED = {media.REQUEST: False, media.CHUNKED_REQUEST: True}
_KEY_PROBLEM = to_json({"type": media.KEY_PROBLEM, "title": "key identifier unknown"})


class Endpoint:
    def __init__(self, node: GatewayNode) -> None:
        self._node = node
        self.admission = Admission(node)
        self.vitals = Vitals(node)
        self.metrics = Metrics(node, self.vitals, lambda: self.admission.draining)
        self._budget = Budget()
        self._ticker = Ticker()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        route = request.method, request.raw_path
        if route == ("POST", GATEWAY_PATH):
            self._require_relay(request)
            return await self._post(request)
        if route == ("GET", GATEWAY_PATH):
            self._require_relay(request)
            return _clear(200, media.KEYS, self._node.keys.live[0].configs)
        if route == ("GET", "/v1/models/attestation"):
            return _clear(200, "application/json", to_json(self._node.backends.status()))
        if route == ("GET", "/healthz"):
            troubles = await self.vitals.troubles(draining=self.admission.draining)
            words = " ".join(troubles) or "ok"
            return _clear(503 if troubles else 200, "text/plain", f"{words}\n".encode())
        if route == ("GET", "/metrics"):
            self._require_relay(request)
            return _clear(200, CONTENT_TYPE, await self.metrics.page())
        raise Refusal(404, "not_found", f"requests are sealed and posted to {GATEWAY_PATH}")

    def _require_relay(self, request: web.BaseRequest) -> None:
        if not (authorizations := self._node.hop.authorizations):
            return
        given = request.headers.get("Authorization", "").encode("utf-8", "surrogateescape")
        for authorization in authorizations:
            if hmac.compare_digest(given, authorization):
                return
        self.metrics.count("unknown_relay")
        raise Refusal(403, "unknown_relay", "the relay's credential is missing or wrong")

    async def _post(self, request: web.BaseRequest) -> web.StreamResponse:
        chunked = _CHUNKED.get(media.type_of(request.headers.get("Content-Type")))
        if chunked is None:
            raise Refusal(415, "not_ohttp", f"the content type must be {' or '.join(_CHUNKED)}")
        share = Share(self._budget, server.connection_of(request))
        intake = Intake(self._node, share, chunked=chunked)
        try:
            try:
                response = await self._answer(request, intake, share, chunked)
            finally:
                await intake.aclose()
            if share.charged and not response.prepared:
                # A large answer counts until it has left, however slow its reader.
                await response.prepare(request)
                await response.write_eof()
            return response
        finally:
            share.release()

    async def _answer(
        self, request: web.BaseRequest, intake: Intake, share: Share, chunked: bool
    ) -> web.StreamResponse:
        opened = intake.opened
        try:
            inner = await intake.receive(server.Body(request, MAX_SEALED_REQUEST))
        except WrongKey:
            self.metrics.count(Code.STALE_KEY)
            return _clear(400, media.PROBLEM, _KEY_PROBLEM)
        except (TooLarge, Refusal) as error:
            # Under another name it would outlive this block, and keep the request in a cycle.
            error = intake.unwelcome or _as_refusal(error)
            self.metrics.count(error.code)
            if not opened.authenticated:
                return server.problem(error)
            reply = SealedReply(request, opened.response(), chunked, self._ticker)
            return reply.refuse("", error)
        except FormatError as error:
            self.metrics.count("bad_encapsulation")
            # RFC 9458, section 5.2: what fails to decrypt is answered in the clear.
            return server.problem(Refusal(400, "bad_encapsulation", str(error)))
        reply = SealedReply(request, opened.response(), chunked, self._ticker)
        exchange = InnerExchange(self._node, self.admission, reply, share)
        try:
            return await exchange.serve(intake.key, inner)
        finally:
            outcome = reply.outcome
            challenged = outcome == ANSWERED and intake.key is challenge.KEY
            self.metrics.count(CHALLENGE if challenged else outcome)


def _as_refusal(error: TooLarge | Refusal) -> Refusal:
    return error if isinstance(error, Refusal) else Refusal(413, "too_large", str(error))


def _clear(status: int, content_type: str, body: bytes) -> web.Response:
    headers = {"Content-Type": content_type, "Cache-Control": "no-store"}
    return web.Response(status=status, body=body, headers=headers)
