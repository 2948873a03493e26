"""The gateway outside the seal: three routes, and opening what is posted to one of them."""

import hmac
from contextlib import aclosing

from aiohttp import web

from underseal_core.errors import FormatError, Refusal, TooLarge, WrongKey
from underseal_core.ohttp import media
from underseal_core.protocol.constants import GATEWAY_PATH, MAX_SEALED_REQUEST
from underseal_core.protocol.gateway_config import ENV_RELAY_CREDENTIAL
from underseal_core.schema import to_json
from underseal_gateway.node import GatewayNode
from underseal_gateway.request.admission import Admission
from underseal_gateway.request.exchange import InnerExchange
from underseal_gateway.request.intake import Intake
from underseal_gateway.request.memory import Budget, Share
from underseal_gateway.request.reply import SealedReply
from underseal_gateway.request.ticker import Ticker
from underseal_net import server

_CHUNKED = {media.REQUEST: False, media.CHUNKED_REQUEST: True}
_KEY_PROBLEM = to_json({"type": media.KEY_PROBLEM, "title": "key identifier unknown"})


class Endpoint:
    def __init__(self, node: GatewayNode) -> None:
        self._node = node
        credential = node.environment.get(ENV_RELAY_CREDENTIAL)
        self._authorization = credential and f"Bearer {credential}".encode()
        self.admission = Admission(node)
        self._budget = Budget()
        self._ticker = Ticker()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        route = request.method, request.raw_path
        if route == ("POST", GATEWAY_PATH):
            self._require_relay(request)
            share = Share(self._budget, server.connection_of(request))
            try:
                response = await self._post(request, share)
                if share.charged and not response.prepared:
                    # A large answer counts until it has left, however slow its reader.
                    await response.prepare(request)
                    await response.write_eof()
                return response
            finally:
                share.release()
        if route == ("GET", GATEWAY_PATH):
            self._require_relay(request)
            return _clear(200, media.KEYS, self._node.keys.live[0].configs)
        if route == ("GET", "/v1/models/attestation"):
            return _clear(200, "application/json", to_json(self._node.backends.status()))
        if route == ("GET", "/healthz"):
            return await self._health()
        raise Refusal(404, "not_found", f"requests are sealed and posted to {GATEWAY_PATH}")

    async def _health(self) -> web.Response:
        await self._node.backends.recheck()
        if self.admission.draining:
            return _clear(503, "text/plain", b"draining\n")
        if self._node.withdrawn():
            return _clear(503, "text/plain", b"withdrawn\n")
        if not self._node.backends.all_up():
            return _clear(503, "text/plain", b"model_down\n")
        return _clear(200, "text/plain", b"ok\n")

    def _require_relay(self, request: web.BaseRequest) -> None:
        if self._authorization:
            given = request.headers.get("Authorization", "").encode("utf-8", "surrogateescape")
            if not hmac.compare_digest(given, self._authorization):
                raise Refusal(403, "unknown_relay", "the relay's credential is missing or wrong")

    async def _post(self, request: web.BaseRequest, share: Share) -> web.StreamResponse:
        chunked = _CHUNKED.get(media.type_of(request.headers.get("Content-Type")))
        if chunked is None:
            raise Refusal(415, "not_ohttp", f"the content type must be {' or '.join(_CHUNKED)}")
        async with aclosing(Intake(self._node, share, chunked=chunked)) as intake:
            opened = intake.opened
            try:
                inner = await intake.receive(server.Body(request, MAX_SEALED_REQUEST))
            except WrongKey:
                return _clear(400, media.PROBLEM, _KEY_PROBLEM)
            except (TooLarge, Refusal) as error:
                if not opened.authenticated:
                    return server.problem(_as_refusal(error))
                reply = SealedReply(request, opened.response(), chunked, self._ticker)
                return reply.refuse("", _as_refusal(error))
            except FormatError as error:
                # RFC 9458, section 5.2: what fails to decrypt is answered in the clear.
                return server.problem(Refusal(400, "bad_encapsulation", str(error)))
            reply = SealedReply(request, opened.response(), chunked, self._ticker)
            exchange = InnerExchange(self._node, self.admission, reply, share)
            return await exchange.serve(intake.key, inner)


def _as_refusal(error: TooLarge | Refusal) -> Refusal:
    return error if isinstance(error, Refusal) else Refusal(413, "too_large", str(error))


def _clear(status: int, content_type: str, body: bytes) -> web.Response:
    headers = {"Content-Type": content_type, "Cache-Control": "no-store"}
    return web.Response(status=status, body=body, headers=headers)
